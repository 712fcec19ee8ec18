"""Chooses a few cases out of a product of settings, so that every two values still meet in one of them."""

import dataclasses
import itertools


def factors(parameters):
    """A test's parameters as (name, value) pairs. Each field of a dataclass, such as `Setup`, counts as one."""
    for name, value in parameters.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            yield from (
                (f"{name}.{field.name}", repr(getattr(value, field.name))) for field in dataclasses.fields(value)
            )
        else:
            yield name, repr(value)


def pairwise(cases):
    """The positions of the chosen `cases`, which are dicts of parameters. Of equally good ones, the earliest wins."""
    unmet = [set(itertools.combinations_with_replacement(factors(case), 2)) for case in cases]
    chosen = []
    while any(unmet):
        chosen.append(best := max(range(len(cases)), key=lambda position: len(unmet[position])))
        unmet = [pairs - unmet[best] for pairs in unmet]
    return sorted(chosen)
