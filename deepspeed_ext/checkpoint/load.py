"""One load: find the folder, see that all is there, is undamaged and fits, and only then change the engine.

A checkpoint that is cut as this engine would cut it goes through DeepSpeed's own code. Any other is resharded.
"""

import contextlib
import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint import constants as keys
from deepspeed.runtime.engine import DeepSpeedEngine

from ..errors import ArgumentError, DeepSpeedExtError
from ..optim import checkpoint as whole_format
from ..optim.masters import Masters
from ..patching import replaced
from . import file_system, folder, manifest, reshard
from .manifest import Manifest
from .ranks import Ranks
from .saved import Saved
from .survey import Options, Survey

UNCHANGED = "Nothing was loaded."
_HALF_DONE = "A part may have been loaded, so load a checkpoint before you train on."
_ATTEMPTS = 3


def _find_folder(ranks: Ranks, load_dir: Path, tag: str) -> Path:
    """The first candidate that holds the same save on all ranks. See Note [Publishing] in folder.py."""
    by_save: dict[str | None, Path] = {}

    def look() -> list[str | None]:
        for candidate in folder.candidates(load_dir, tag):
            # A kill while a manifest was copied leaves it cut short, after the one that it was copied from.
            with contextlib.suppress(*[ArgumentError] * bool(by_save)):
                by_save.setdefault(found.save if (found := Manifest.read(candidate)) else None, candidate)
        if not by_save:
            raise ArgumentError(f"{load_dir / tag} does not exist")
        return list(by_save)

    found = ranks.together(look, UNCHANGED)
    for save in found[0]:
        if all(save in own for own in found):
            return by_save[save]
    if all(None not in own for own in found):
        raise ArgumentError(f"The ranks' disks hold different saves in {load_dir / tag}. {UNCHANGED}")
    return next(iter(by_save.values()))  # some rank has no manifest that fits, and will say which file is at fault


def _manifest_in(place: Path) -> bytes | None:
    file_system.refresh(place / manifest.NAME)
    with contextlib.suppress(OSError):
        return (place / manifest.NAME).read_bytes()
    return None


def _share_out(files_by_rank: list[list[Any]]) -> list[list[str]]:
    """Gives each file, as (size, name, identity...), to the least busy of the ranks that use it."""
    users: dict[tuple[Any, ...], list[int]] = {}
    for rank, files in enumerate(files_by_rank):
        for file in files:
            users.setdefault(tuple(file), []).append(rank)
    shares: list[list[str]] = [[] for _ in files_by_rank]
    loads = [0] * len(shares)
    for file in sorted(users, key=lambda file: (len(users[file]), -file[0])):
        rank = min(users[file], key=loads.__getitem__)
        loads[rank] += file[0]
        shares[rank].append(file[1])
    return shares


class Load:
    """Owns the plan of what to copy from the checkpoint's mapped files."""

    def __init__(self, engine: DeepSpeedEngine, masters: Masters, ranks: Ranks, options: Options) -> None:
        self._engine, self._masters, self._ranks, self._options = engine, masters, ranks, options
        self._state: reshard.FlatState | reshard.UncutState | reshard.WholeState | None = None
        self._saved: Saved | None = None

    def run(self, load_dir: Path, tag: str) -> tuple[str, dict[str, Any]]:
        """Starts again if another job replaces the checkpoint before all of its files are open."""
        for _ in range(_ATTEMPTS):
            before, self._saved = _manifest_in(load_dir / tag), None
            try:
                is_as_saved = self._prepare(_find_folder(self._ranks, load_dir, tag))
            except (DeepSpeedExtError, OSError):
                if self._was_replaced(load_dir / tag, before):
                    continue
                raise
            if not self._was_replaced(load_dir / tag, before):
                get_accelerator().synchronize()  # an upload may still be reading what the host will write
                return self._load_as_saved() if is_as_saved else self._load_resharded()
        raise ArgumentError(
            f"{load_dir / tag} changed each time that it was read: another job saves there. {UNCHANGED}"
        )

    def _was_replaced(self, place: Path, before: bytes | None) -> bool:
        has_changed = _manifest_in(place) != before or (self._saved is not None and self._saved.has_changed())
        return any(self._ranks.collect(has_changed))

    def _prepare(self, place: Path) -> bool:
        """Returns whether DeepSpeed can load it."""

        def look() -> tuple[int, int | None, bool]:
            self._survey = Survey(self._engine, place, self._options)
            self._saved = self._survey.saved
            return *self._survey.steps(), self._survey.is_as_saved

        def plan() -> tuple[int, list[Any]]:
            self._survey.check_model() if is_as_saved else self._plan()
            used = self._survey.saved.used.items()  # disks that are local to each node have their own under one name
            return self._engine.global_rank, [
                (seen.st_size, name, seen.st_ino, seen.st_ctime_ns) for name, seen in used
            ]

        *counters, are_as_saved = zip(*self._ranks.together(look, UNCHANGED), strict=True)
        for counter in counters:
            if len(steps := set(counter) - {None}) > 1:
                raise ArgumentError(f"{place} is a mix of the saves at steps {sorted(steps)}. {UNCHANGED}")
        is_as_saved = all(are_as_saved)
        ranks, files = zip(*self._ranks.together(plan, UNCHANGED), strict=True)
        own = _share_out(list(files))[ranks.index(self._engine.global_rank)]
        self._ranks.together(lambda: list(map(self._survey.saved.check_for_damage, own)), UNCHANGED)
        return is_as_saved

    def _plan(self) -> None:
        survey, saved, options = self._survey, self._survey.saved, self._options
        strict = options.load_module_strict and not options.custom_load_fn and saved.model["module"] is not None
        self._weights = reshard.Weights(saved, survey.params, self._masters, survey.uses_zero_files, strict)
        if survey.with_state and whole_format.KEY in saved.optimizer(saved.rank):
            self._state = reshard.WholeState(saved, self._engine.optimizer.whole)
        elif survey.with_state:
            self._state = reshard.flat_state(saved, self._masters, self._engine.optimizer)
        survey.check_model()

    def _load_as_saved(self) -> tuple[str, dict[str, Any]]:
        engine, saved = self._engine, self._survey.saved

        def together(step: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: self._together(lambda: step(*args, **kwargs))

        def optimizer_files(*args: Any, **kwargs: Any) -> list[str | None]:
            paths = (saved.folder / saved.optimizer_file(rank) for rank in range(saved.size))
            return [str(path) if path.exists() else None for path in paths]  # the others may be on other nodes

        def read(path: str, **how: Any) -> Any:
            if not folder.OWN_FILE.fullmatch(name := os.path.relpath(path, saved.folder)):
                return read_other(path, **how)
            if name not in last:  # DeepSpeed reads each model file twice in a row
                last.clear()
                last[name] = saved.copy_of(name, with_weights=self._options.custom_load_fn is not None)
            return last[name]

        last: dict[str, Any] = {}
        read_other = engine.checkpoint_engine.load
        steps = {name: together(getattr(engine, name)) for name in ("_load_checkpoint", "_load_zero_checkpoint")}
        with (
            replaced(engine, _get_all_zero_checkpoint_names=optimizer_files, **steps),
            replaced(engine.checkpoint_engine, load=read),
        ):
            place = str(saved.folder.parent), saved.folder.name
            return DeepSpeedEngine.load_checkpoint(engine, *place, **self._options._asdict())

    def _load_resharded(self) -> tuple[str, dict[str, Any]]:
        wrapper = self._engine.optimizer

        def load() -> tuple[str, dict[str, Any]]:
            result = self._load_model_file()
            self._weights.load()
            if self._state is not None:
                self._state.load(wrapper)
                reshard.load_loss_scale(self._survey.saved, wrapper)
            return result

        if self._engine.zero_optimization_partition_weights():
            getattr(wrapper, "parameter_offload", wrapper).partition_all_parameters()
        result = self._together(load)
        if self._engine._optimizer_has_ckpt_event_epilogue():
            wrapper.checkpoint_event_epilogue()
        return result

    def _load_model_file(self) -> tuple[str, dict[str, Any]]:
        """Has DeepSpeed load all but the sharded parts: buffers, the scheduler, counters and the program's state."""
        engine, saved, options = self._engine, self._survey.saved, self._options
        bulk = {"module": self._survey.model_state(), keys.FROZEN_PARAM_FRAGMENTS: None, "optimizer": None}
        contents = copy.deepcopy({key: value for key, value in saved.model.items() if key not in bulk}) | bulk
        names = [saved.model_file(saved.rank, f"mp_rank_{part:02}") for part in range(saved.parts)]
        paths, read = [str(saved.folder / name) for name in names], engine.checkpoint_engine.load
        with (
            replaced(
                engine,
                _get_all_ckpt_names=lambda *args: paths,
                optimizer=None,
            ),
            replaced(engine, zero_nvme_offload_optimizer=lambda: False),
            replaced(engine.checkpoint_engine, load=lambda at, **how: contents if at in paths else read(at, **how)),
        ):
            # Without the optimizer's state, some releases would read all weights by themselves.
            arguments = options._replace(load_optimizer_states=True)._asdict()
            return engine._load_checkpoint(str(saved.folder.parent), saved.folder.name, **arguments)

    def _together(self, work: Callable[[], Any]) -> Any:
        results = []
        self._ranks.together(lambda: results.append(work()), _HALF_DONE)
        return results[0]
