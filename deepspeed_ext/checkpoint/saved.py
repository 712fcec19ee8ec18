"""Reads a checkpoint in DeepSpeed's format, whoever wrote it, and says where each parameter's elements lie.

Files are mapped into memory as they are first needed, so a rank reads only the elements that it copies.
"""

import contextlib
import copy
import functools
import itertools
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.checkpoint import constants as keys
from deepspeed.runtime.swap_tensor import optimizer_utils
from deepspeed.runtime.swap_tensor.aio_config import get_aio_config

from ..errors import ArgumentError, UnsupportedError
from ..optim import flat_files
from ..optim.flat_state import MOMENTS
from . import checksums
from .manifest import Manifest

ALIGNMENT = "param_alignment_paddings"
_MODEL_FILE = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt")


class Span(NamedTuple):
    """Elements of a flattened parameter from `start` on, which lie in `rank`'s flat tensor number `flat`."""

    start: int
    rank: int
    flat: int
    within: slice


class Place(NamedTuple):
    """Where a trained parameter begins: at stage 3 in each rank's flat tensor, and else in all of them end to end."""

    flat: int
    offset: int
    shape: torch.Size


def offloaded_folder(folder: Path, rank: int, prefix: str = "") -> Path:
    return folder / "offloaded_tensors" / f"{prefix}rank{rank:02}"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ArgumentError(f"{path} is cut short or damaged ({type(error).__name__}: {error}).") from error


class Saved:
    """Owns the mapped files of one checkpoint, for one part of a model-parallel model."""

    def __init__(self, folder: Path, own_model_file: str, rank: int, storage_rank: int) -> None:
        """`own_model_file` is the name under which this rank would save. `rank` is the data-parallel one."""
        self.folder, self.manifest = folder, Manifest.read(folder)
        self._own_ranks, self._part = (rank, storage_rank), own_model_file[own_model_file.index("mp_rank_") :][:-16]
        self._files: dict[str, Any] = {}
        self._mapped: set[str] = set()
        self._optimizers: dict[int, dict[str, Any]] = {}  # these two are asked for each parameter
        self._flat_sizes: dict[int, int] = {}
        self.used: dict[str, os.stat_result] = {}  # each file that the load depends on, as it was first seen
        names = self.manifest.files if self.manifest else [path.name for path in folder.glob("*_model_states.pt")]
        found = sorted(filter(_MODEL_FILE.fullmatch, names), key=lambda name: name != own_model_file)
        self.model = self.read(found[0] if found else own_model_file)
        self.is_partitioned = bool(found) and found[0].startswith("zero")  # stage 3
        self.size, self.parts = int(self.model["dp_world_size"]), int(self.model["mp_world_size"])
        self.rank = rank % self.size  # whose files this rank takes where any would do

    def open_own_part(self) -> None:
        self.model = self.read(self.model_file(self.rank))

    def read(self, name: str) -> Any:
        if name not in self._files:
            path = self.require(name)
            with _reading(path):
                if zipfile.is_zipfile(path):
                    checksums.check_records(path, with_tensors=False)  # a damaged pickle could do anything
                    self._mapped.add(name)
                self._files[name] = torch.load(path, "cpu", weights_only=False, mmap=name in self._mapped)
        return self._files[name]

    def copy_of(self, name: str, with_weights: bool) -> Any:
        """A file's contents to keep. If it has been read before, they are the same, whatever has its name by now.

        Unless `with_weights`, those and Adam's moments stay mapped, for a load that only copies from them.
        """
        contents = self.read(name)
        if name not in self._mapped:
            return self._files.pop(name)
        if with_weights or name.startswith(("layer_", "expert_", "expp_")):
            return copy.deepcopy(contents)
        optimizer = contents.get(keys.OPTIMIZER_STATE_DICT) if name.endswith("optim_states.pt") else {}
        masters = (optimizer.get(key) or () for key in (keys.FP32_FLAT_GROUPS, keys.SINGLE_PARTITION_OF_FP32_GROUPS))
        inner = optimizer.get(keys.OPTIMIZER_STATE_DICT) or optimizer.get(keys.BASE_OPTIMIZER_STATE)
        states = inner.get("state", {}).values() if isinstance(inner, dict) else ()
        moments = (state.get(key) for state in states if isinstance(state, dict) for key in MOMENTS)
        weights = itertools.chain(*masters, moments, (contents.get("module") or {}).values())
        only_read = [contents.get(keys.PARAM_SHAPES), *map(optimizer.get, (keys.PARAM_SLICE_MAPPINGS, flat_files.KEY))]
        return copy.deepcopy(contents, {id(each): each for each in (*filter(torch.is_tensor, weights), *only_read)})

    def require(self, name: str) -> Path:
        if name not in self.used:
            if self.manifest:
                self.manifest.check_file(self.folder, name)
            elif not (self.folder / name).exists():
                raise ArgumentError(f"{self.folder / name} is missing.")
            self.used[name] = (self.folder / name).stat()
        return self.folder / name

    def check_for_damage(self, name: str) -> None:
        """Reads all of the file."""
        path = self.folder / name
        if self.manifest and (expected := self.manifest.files[name].whole_checksum) is not None:
            if checksums.of_whole(path) != expected:
                raise ArgumentError(f"{path} is damaged: it does not have the checksum that it was saved with.")
        elif path.suffix == ".pt":
            with _reading(path):
                if zipfile.is_zipfile(path):
                    checksums.check_records(path, with_tensors=True)
                elif name not in self._files:
                    torch.load(path, "cpu", weights_only=False)

    def has_changed(self) -> bool:
        try:
            now = [(before, (self.folder / name).stat()) for name, before in self.used.items()]
        except OSError:
            return True
        return any((old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns) for old, new in now)

    def model_file(self, rank: int, part: str | None = None) -> str:
        return f"zero_pp_rank_{rank}_" * self.is_partitioned + f"{part or self._part}_model_states.pt"

    def optimizer_file(self, rank: int) -> str:
        name = f"zero_pp_rank_{rank}_{self._part}_optim_states.pt"
        config = self.model.get("ds_config") or {}
        is_bf16 = (config.get("bf16") or config.get("bfloat16") or {}).get("enabled")
        names = [f"bf16_{name}", name][:: 1 if is_bf16 else -1]
        return next(filter(self._has, [*names, name.replace("_optim_states.", "optim_states.")]), names[0])

    def optimizer(self, rank: int) -> dict[str, Any]:
        if rank not in self._optimizers:
            self._optimizers[rank] = self.read(self.optimizer_file(rank))[keys.OPTIMIZER_STATE_DICT]
        return self._optimizers[rank]

    @property
    def has_zero_files(self) -> bool:
        return self.model.get(keys.PARAM_SHAPES) is not None

    @property
    def has_swap_files(self) -> bool:
        """Whether its optimizer lay on NVMe. The folder does not tell: an earlier checkpoint may have left it."""
        zero = self.model.get("ds_config", {}).get("zero_optimization") or {}
        return self.is_partitioned and (zero.get("offload_optimizer") or {}).get("device") == "nvme"

    @property
    def is_elastic(self) -> bool:
        """Whether `elastic_checkpoint` has saved the state, which then has no padding and no groups."""
        return isinstance(self.optimizer(self.rank).get(keys.BASE_OPTIMIZER_STATE), list)

    @functools.cached_property
    def places(self) -> dict[str, Place]:
        places, paddings = {}, None if self.is_partitioned else self.optimizer(self.rank).get(ALIGNMENT)
        for flat, shapes in enumerate(self.model[keys.PARAM_SHAPES]):
            offset = 0
            for position, (name, shape) in enumerate(shapes.items()):
                places[name] = Place(flat, offset, torch.Size(shape))
                offset += self._room_for(places[name].shape) + (paddings[flat][position] if paddings else 0)
        return places

    def spans(self, name: str, start: int, stop: int) -> Iterator[Span]:
        """Where a trained parameter's elements from `start` to `stop` lie."""
        flat, offset, shape = self.places[name]
        if self.is_partitioned:
            for first, rank, within in cut(start, stop, self._room_for(shape)):
                yield Span(first, rank, flat, slice(within.start + offset, within.stop + offset))
        else:
            for first, rank, within in cut(start + offset, stop + offset, self.flat_size(flat)):
                yield Span(first - offset, rank, flat, within)

    def flat_size(self, flat: int) -> int:
        """The elements in each rank's flat tensor, with padding."""
        if self.is_partitioned:
            if flat not in self._flat_sizes:
                self._flat_sizes[flat] = sum(map(self._room_for, self.model[keys.PARAM_SHAPES][flat].values()))
            return self._flat_sizes[flat]
        state = self.optimizer(self.rank)
        padding = state[keys.GROUP_PADDINGS][flat] if keys.ZERO_STAGE in state else 0  # BF16_Optimizer saves it too
        return int(state[keys.SINGLE_PARTITION_OF_FP32_GROUPS][flat].numel() + padding)

    def masters(self, rank: int, flat: int) -> torch.Tensor:
        key = keys.FP32_FLAT_GROUPS if self.is_partitioned else keys.SINGLE_PARTITION_OF_FP32_GROUPS
        return self._with_swap_file(self.optimizer(rank)[key][flat], rank, flat)

    def inner_state_dict(self, rank: int) -> dict[str, Any]:
        """The `state_dict` of the optimizer that ZeRO wraps. Its parameters are the flat tensors."""
        state = self.optimizer(rank)
        inner = state[keys.OPTIMIZER_STATE_DICT if self.is_partitioned else keys.BASE_OPTIMIZER_STATE]
        if isinstance(inner, dict):
            return inner
        step = {"step": state[keys.BASE_OPTIMIZER_STATE_STEP]} if keys.BASE_OPTIMIZER_STATE_STEP in state else {}
        return {"state": dict(enumerate(inner)), "param_groups": [{"params": [n], **step} for n in range(len(inner))]}

    def optimizer_steps(self) -> int | None:
        """How often the optimizer in this rank's file had stepped, if it counts that."""
        inner = self.inner_state_dict(self.rank)
        states = [each for each in (*inner["state"].values(), *inner["param_groups"]) if isinstance(each, dict)]
        steps = [torch.as_tensor(state["step"]) for state in states if state.get("step") is not None]
        return max((int(step) for step in steps if step.numel() == 1), default=None)

    def state(self, rank: int, flat: int) -> dict[str, Any]:
        state = self.inner_state_dict(rank)["state"].get(flat, {})
        return {key: self._with_swap_file(value, rank, flat) for key, value in state.items()}

    def frozen(self, name: str, rank: int) -> torch.Tensor | None:
        """One rank's chunk of a weight that stage 3 did not train. None if it lay on NVMe and DeepSpeed saved it."""
        fragment = self.read(self.model_file(rank))[keys.FROZEN_PARAM_FRAGMENTS][name]
        if fragment.dim():
            return fragment.detach().view(-1)
        if not self.manifest and not any(self.folder.glob("offloaded_tensors/frozen_*")):
            return None
        return self.read(f"{self._offloaded(rank, 'frozen_')}/{name}.pt")

    def _with_swap_file(self, value: Any, rank: int, flat: int) -> Any:
        """A tensor that lay on NVMe is saved as a placeholder, and has a file named after its `ds_id`."""
        if not isinstance(value, torch.Tensor):
            return value
        if not self.has_swap_files or not hasattr(value, "ds_id"):
            return value.detach()
        numel, name = self.flat_size(flat), f"{self._offloaded(rank)}/{value.ds_id}.tensor.swp"
        smallest = max(optimizer_utils.MIN_AIO_BYTES, get_aio_config(self.model["ds_config"])["block_size"])
        # A smaller one's file is another run's. A larger one may have its size and be a view of a reused buffer.
        if value.numel() == numel and (numel * value.itemsize < smallest or not self._has(name)):
            return value.detach()
        if (path := self.require(name)).stat().st_size < numel * value.itemsize:
            raise ArgumentError(f"{path} is cut short.")
        return torch.from_file(str(path), shared=False, size=numel, dtype=value.dtype)

    def _offloaded(self, rank: int, prefix: str = "") -> Path:
        """A rank's folder has its global number, or its number on its node."""
        own, storage_rank = self._own_ranks
        if self.parts == 1 and not (self.model["ds_config"].get("checkpoint") or {}).get("use_node_local_storage"):
            return offloaded_folder(Path(), rank, prefix)
        if rank != own:
            raise UnsupportedError("with model parallelism or local disks, NVMe files load only where they were saved")
        return offloaded_folder(Path(), storage_rank, prefix)

    def _room_for(self, shape: torch.Size) -> int:
        numel = torch.Size(shape).numel()
        return -(-numel // self.size) if self.is_partitioned else numel

    def _has(self, name: str) -> bool:
        return name in self.manifest.files if self.manifest else (self.folder / name).exists()


def cut(start: int, stop: int, size: int) -> Iterator[tuple[int, int, slice]]:
    """Cuts a range at the multiples of `size`. Yields each piece's start, its chunk's number and its place there."""
    while start < stop:
        number, offset = divmod(start, size)
        length = min(stop - start, size - offset)
        yield start, number, slice(offset, offset + length)
        start += length
