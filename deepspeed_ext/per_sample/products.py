"""From a weight's shares to one number per sample."""

from typing import TypeGuard

import torch

from .shares import Dense, Lookup, Outer, Share, expanded, outer_products, sample_count, widened

_SCRATCH = 2**20  # elements: samples are taken so many at a time that temporaries stay near this, or else one by one


class Products:
    """Lasts for one backward pass, because layers that read one input, such as q, k and v, share its Gram matrices."""

    def __init__(self) -> None:
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None

    def measure(
        self, shares: list[Share], numel: int, against: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The norms of the shares' sum, and its dot products with `against`."""
        shares = _merged(shares) if len(shares) > 1 else shares
        if len(shares) == 1 and against is None and _is_small(share := shares[0], numel):
            return torch.linalg.vector_norm(outer_products(share), dim=(1, 2)), None
        factored = [share for share in shares if isinstance(share, Outer | Lookup)]
        size, tokens = sample_count(shares[0]), sum(share.right.shape[1] for share in factored)
        by_gram = len(factored) == len(shares) and _gram_is_cheaper(factored, tokens, numel)
        step = max(_SCRATCH // max(tokens * tokens if by_gram else numel, 1), 1)
        norms, dots = [], []
        for start in range(0, size, step):
            stop = min(start + step, size)
            if by_gram:
                some = factored if step >= size else [_narrowed(share, start, stop) for share in factored]
                norms.append(self._squared_norm(some).clamp_min_(0).sqrt_())
                if against is not None:
                    dots.append(torch.stack([_dot(share, against) for share in some]).sum(0))
                continue
            values = expanded(shares[0], start, stop)
            for share in shares[1:]:
                values = values + expanded(share, start, stop)
            norms.append(torch.linalg.vector_norm(values, dim=1))
            if against is not None:
                dots.append(values @ against.reshape(-1).to(values.dtype))
        return _joined(norms), _joined(dots) if dots else None

    def _squared_norm(self, shares: list[Outer | Lookup]) -> torch.Tensor:
        terms = []
        for number, first in enumerate(shares):
            terms.append(_left_gram(first, first).mul_(self._own_gram(first)).sum((1, 2)))
            for second in shares[number + 1 :]:
                terms.append(2 * _left_gram(first, second).mul_(_gram(first.right, second.right)).sum((1, 2)))
        return terms[0] if len(terms) == 1 else torch.stack(terms).sum(0)

    def _own_gram(self, share: Outer | Lookup) -> torch.Tensor:
        right = share.right
        if self._last is None or not right.is_set_to(self._last[0]):
            self._last = right, _gram(right, right)
        return self._last[1]


def _is_small(share: Share, numel: int) -> TypeGuard[Outer]:
    """As an adapter's is, of which a model has hundreds: all samples' gradients are made at once."""
    if not isinstance(share, Outer):
        return False
    size, tokens, width = share.right.shape
    return size * numel <= _SCRATCH and tokens * (width + numel // width) >= numel


def _merged(shares: list[Share]) -> list[Share]:
    """Uses of one weight in the same form are as one use with all their tokens. Lookups come first."""
    groups: dict[tuple[bool, int], list[Outer | Lookup]] = {}
    merged: list[Share] = []
    for share in shares:
        if isinstance(share, Outer | Lookup):
            groups.setdefault((isinstance(share, Outer), share.right.shape[2]), []).append(share)
        else:
            merged.append(share)
    for _, group in sorted(groups.items()):
        first = group[0]
        if len(group) > 1:
            left, right = (torch.cat([share[side] for share in group], 1) for side in (0, 1))  # type: ignore[misc]
            first = Outer(left, right) if isinstance(first, Outer) else Lookup(left, right, first.height)
        merged.append(first)
    return merged


def add_share(shares: list[Share], share: Share) -> None:
    """Dense shares are summed as they come, so that many uses take no more memory than one."""
    for number, earlier in enumerate(shares if isinstance(share, Dense) else ()):
        if isinstance(earlier, Dense) and isinstance(share, Dense):
            shares[number] = Dense(widened(earlier.values) + share.values)
            return
    shares.append(share)


def _gram_is_cheaper(shares: list[Outer | Lookup], tokens: int, numel: int) -> bool:
    """Counts multiplications, and each element of a product that is made as a few."""
    width = shares[0].right.shape[2]
    if any(share.right.shape[2] != width for share in shares):
        return False
    dense_tokens = sum(share.right.shape[1] for share in shares if isinstance(share, Outer))
    return tokens**2 * width + dense_tokens**2 * (numel // width) < (dense_tokens + 16) * numel


def _narrowed(share: Outer | Lookup, start: int, stop: int) -> Outer | Lookup:
    if isinstance(share, Outer):
        return Outer(share.left[start:stop], share.right[start:stop])
    return Lookup(share.ids[start:stop], share.right[start:stop], share.height)


def _gram(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    wide = widened(first)
    return torch.bmm(wide, (wide if second is first else widened(second)).mT)


def _left_gram(first: Outer | Lookup, second: Outer | Lookup) -> torch.Tensor:
    if isinstance(first, Outer):
        return _gram(first.left, second[0])
    if isinstance(second, Lookup):
        dtype = torch.promote_types(first.right.dtype, torch.float32)
        return (first.ids[:, :, None] == second.ids[:, None]).to(dtype)
    return widened(second.left.gather(2, first.ids[:, None].expand(-1, second.left.shape[1], -1))).mT


def _dot(share: Outer | Lookup, against: torch.Tensor) -> torch.Tensor:
    right = widened(share.right)
    matrix = against.reshape(-1, right.shape[2]).to(right.dtype)
    pulled = widened(share.left) @ matrix if isinstance(share, Outer) else matrix[share.ids]
    return pulled.mul_(right).sum((1, 2))


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
