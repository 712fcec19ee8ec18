"""Stage-3 checkpoints in which some tensors are files beside DeepSpeed's, because they lay on NVMe.

DeepSpeed saves such a tensor as an empty stand-in, and copies the optimizer's swap files. Its loader only copies them
back, so a new process resumes without the optimizer's state, the loss scale and the sub-groups too small to swap. Here
the files take the place of the stand-ins, and the checkpoint then loads as any other does, with or without NVMe.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint.constants import FP32_FLAT_GROUPS, FROZEN_PARAM_FRAGMENTS, OPTIMIZER_STATE_DICT, PARAM_SHAPES
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.swap_tensor import optimizer_utils
from deepspeed.runtime.swap_tensor.aio_config import get_aio_config

from ..comm.group import CommGroup
from ..comm.rank_sync import RankSync
from ..compat.releases import READS_WEIGHTS_OFFLINE
from ..errors import ArgumentError
from ..log import listing, warn
from ..patching import replaced
from ..zero3 import disk
from .stages.nvme import NvmeOptimizer
from .stages.stage3 import Stage3Optimizer


@dataclass
class _Load:
    """What one call of `load_checkpoint` has found out so far."""

    folder: str = ""
    tag: str = ""
    with_state: bool = True
    zero_states: list[Any] | None = None  # the optimizer's files, if swap files have been put into them


class NvmeCheckpoints(DeepSpeedEngine):
    _load: _Load | None = None

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_our_stage_3() or self.load_universal_checkpoint():
            return super().load_checkpoint(*args, **kwargs)
        # The master weights always come from the checkpoint, so none need be made from the model's.
        skipped = {"_restore_from_bit16_weights": lambda: None} if isinstance(self.optimizer, NvmeOptimizer) else {}
        with (
            replaced(self, _load=_Load(), zero_nvme_offload_optimizer=lambda: False),
            replaced(self.optimizer, **skipped),
        ):
            return super().load_checkpoint(*args, **kwargs)

    def _save_checkpoint(self, save_dir: str, tag: str, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(save_dir, tag, *args, **kwargs)
        if not self._has_our_stage_3():
            return
        frozen_files = self._offloaded_tensors(save_dir, tag, "frozen_")
        # DeepSpeed would overwrite all else under this tag and then fail on these, leaving a mix of two checkpoints.
        for earlier in filter(Path.is_dir, (self._offloaded_tensors(save_dir, tag), frozen_files)):
            shutil.rmtree(earlier)
        if not kwargs.get("exclude_frozen_parameters"):
            self._save_frozen(frozen_files)

    def _load_checkpoint(self, load_dir: str, tag: str, *args: Any, **kwargs: Any) -> Any:
        if self._load is None:
            return super()._load_checkpoint(load_dir, tag, *args, **kwargs)
        wants_state = kwargs.get("load_optimizer_states", True)
        self._load.folder, self._load.tag = load_dir, tag
        self._load.with_state = wants_state and not kwargs.get("load_module_only")
        if wants_state or not self._must_read_weights_itself(load_dir, tag):
            return super()._load_checkpoint(load_dir, tag, *args, **kwargs)
        path, client_state = super()._load_checkpoint(load_dir, tag, *args, **kwargs | {"load_optimizer_states": True})
        if path is not None:
            self._load_zero_checkpoint(load_dir, tag, load_optimizer_states=False)
        return path, client_state

    def load_module_state_dict(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """A load changes nothing before this step, so here it can still be refused with nothing lost."""
        if self._load is not None and disk.has_swap_files(checkpoint):
            self._check_sub_groups(checkpoint)
            self._load.zero_states = self._read_with_swap_files(self._load, checkpoint)
        if self._has_our_stage_3() and (fragments := checkpoint.get(FROZEN_PARAM_FRAGMENTS)):
            checkpoint = checkpoint | {FROZEN_PARAM_FRAGMENTS: fragments | self._load_frozen(fragments)}
        super().load_module_state_dict(checkpoint, *args, **kwargs)

    def _get_all_zero_checkpoints(self, load_dir: str, tag: str) -> Any:
        return (self._load and self._load.zero_states) or super()._get_all_zero_checkpoints(load_dir, tag)

    def _must_read_weights_itself(self, load_dir: str, tag: str) -> bool:
        """zero_to_fp32 does not know the swap files. A folder that is left over does no harm here."""
        has_nvme = isinstance(self.optimizer, NvmeOptimizer) or self._offloaded_tensors(load_dir, tag).is_dir()
        return READS_WEIGHTS_OFFLINE and has_nvme

    def _has_our_stage_3(self) -> bool:
        return isinstance(self.optimizer, Stage3Optimizer)

    def _offloaded_tensors(self, folder: str, tag: str, prefix: str = "") -> Path:
        rank = self.local_rank if self.use_node_local_storage() else self.global_rank
        return Path(folder, str(tag), "offloaded_tensors", f"{prefix}rank{rank:02}")

    def _check_sub_groups(self, checkpoint: dict[str, Any]) -> None:
        """A swap file is padded, so its size does not tell."""
        saved, own = (
            [list(group.items()) for group in groups]
            for groups in (checkpoint[PARAM_SHAPES], self._get_zero_param_shapes())
        )
        if saved != own or checkpoint["dp_world_size"] != self.seq_dp_world_size:
            raise ArgumentError(
                "The checkpoint was saved with NVMe offload, and its trained parameters or their sub-groups differ "
                'from this engine\'s. Load it with the same model, number of ranks and "sub_group_size".'
            )

    def _save_frozen(self, folder: Path) -> None:
        """DeepSpeed leaves frozen weights on NVMe out. Each gets a file, since together they may not fit in memory."""
        for name, param in self.module.named_parameters():
            if disk.is_on_disk(param) and not param.requires_grad:
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(disk.partition_of(param), folder / f"{name}.pt")

    def _load_frozen(self, fragments: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those that lie on NVMe, or did. Returns fragments with which DeepSpeed leaves them as they are."""
        done, missing = {}, []
        folder = self._load and self._offloaded_tensors(self._load.folder, self._load.tag, "frozen_")
        param: Any
        for name, param in self.module.named_parameters():
            if (saved := fragments.get(name)) is None or (saved.dim() and not disk.is_on_disk(param)):
                continue
            done[name] = param.ds_tensor
            if not saved.dim():  # the stand-in
                if not folder or not (path := folder / f"{name}.pt").exists():
                    missing.append(name)
                    continue
                saved = torch.load(path)
            with disk.editing(param) as partition:
                partition.copy_(saved.view_as(partition))
        if missing:
            warn(
                f"the checkpoint lacks the frozen weights that lay on NVMe ({listing(missing, most=3)}), as those that "
                "DeepSpeed saves do. They keep their present values."
            )
        return done

    def _read_with_swap_files(self, load: _Load, checkpoint: dict[str, Any]) -> Any:
        with replaced(self, loaded_checkpoint_dp_world_size=self.seq_dp_world_size):
            state_dicts = super()._get_all_zero_checkpoints(load.folder, load.tag)
        group = CommGroup.of(self.optimizer.dp_process_group)
        missing = self._map_swap_files(load, state_dicts[group.rank], checkpoint["ds_config"]) if state_dicts else ""
        if path := max(RankSync.of(group).collect(missing)):
            raise ArgumentError(f"The checkpoint was saved with NVMe offload, and {path} is missing or cut short.")
        return state_dicts

    def _map_swap_files(self, load: _Load, state_dict: dict[str, Any], config: dict[str, Any]) -> str:
        """Returns the first file that is missing. A file has the number that its sub-group had when it was saved."""
        optimizer, masters = self.optimizer, state_dict[FP32_FLAT_GROUPS]
        folder = self._offloaded_tensors(load.folder, load.tag)
        states = state_dict[OPTIMIZER_STATE_DICT]["state"].values() if load.with_state else ()
        tensors = [*masters, *(value for state in states for value in state.values() if hasattr(value, "ds_id"))]
        groups = {master.ds_id: group for group, master in enumerate(masters)}
        smallest = max(optimizer_utils.MIN_AIO_BYTES, get_aio_config(config)["block_size"])
        for tensor in tensors:
            group, path = groups[tensor.ds_id.rpartition("-")[2]], folder / f"{tensor.ds_id}.tensor.swp"
            numel = optimizer.fp16_partitioned_groups_flat_numel[group]
            size = numel * tensor.element_size()
            # A smaller one's file is another run's. A larger one may have its size and be a view of a reused buffer.
            if size >= smallest and path.exists() and path.stat().st_size >= size:
                mapped = torch.from_file(str(path), shared=False, size=numel, dtype=tensor.dtype)
                tensor.data = mapped if optimizer._swappable_optimizer_subgroup(group) else mapped.clone()
            elif tensor.numel() != numel:
                return str(path)
        return ""
