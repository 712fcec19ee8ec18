"""Stage-3 checkpoints in which some tensors are files beside DeepSpeed's, because they lay on NVMe.

DeepSpeed saves such a tensor as an empty stand-in, and copies the optimizer's swap files. Its loader only copies them
back, so a new process resumes without the optimizer's state, the loss scale and the sub-groups too small to swap. Here
the files take the place of the stand-ins, and the checkpoint then loads as any other does, with or without NVMe.
"""

from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint.constants import FP32_FLAT_GROUPS, FROZEN_PARAM_FRAGMENTS, OPTIMIZER_STATE_DICT, PARAM_SHAPES
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.swap_tensor import optimizer_utils
from deepspeed.runtime.swap_tensor.aio_config import get_aio_config

from ..comm.group import CommGroup
from ..comm.rank_sync import RankSync
from ..errors import ArgumentError
from ..log import listing, warn
from ..patching import replaced
from .releases import READS_WEIGHTS_OFFLINE
from .stages.nvme import NvmeOptimizer
from .stages.stage3 import Stage3Optimizer
from .zero3 import disk


class NvmeCheckpoints(DeepSpeedEngine):
    _frozen_files: Path | None = None  # while a checkpoint is loaded
    _saved_config: dict[str, Any] = {}  # noqa: RUF012  (of the checkpoint that was read last; replaced, never changed)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_our_stage_3() or self.load_universal_checkpoint():
            return super().load_checkpoint(*args, **kwargs)
        # The master weights always come from the checkpoint, so none need be made from the model's.
        skipped = {"_restore_from_bit16_weights": lambda: None} if isinstance(self.optimizer, NvmeOptimizer) else {}
        with replaced(self, zero_nvme_offload_optimizer=lambda: False), replaced(self.optimizer, **skipped):
            return super().load_checkpoint(*args, **kwargs)

    def _save_checkpoint(self, save_dir: str, tag: str, *args: Any, **kwargs: Any) -> None:
        """DeepSpeed leaves frozen weights on NVMe out. Each gets a file, since together they may not fit in memory."""
        super()._save_checkpoint(save_dir, tag, *args, **kwargs)
        if self._has_our_stage_3() and not kwargs.get("exclude_frozen_parameters"):
            folder = self._offloaded_tensors(save_dir, tag, "frozen_")
            for name, param in self.module.named_parameters():
                if disk.is_on_disk(param) and not param.requires_grad:
                    folder.mkdir(parents=True, exist_ok=True)
                    torch.save(disk.partition_of(param), folder / f"{name}.pt")

    def _load_checkpoint(self, load_dir: str, tag: str, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, _frozen_files=self._offloaded_tensors(load_dir, tag, "frozen_")):
            if kwargs.get("load_optimizer_states", True) or not self._must_read_weights_itself(load_dir, tag):
                return super()._load_checkpoint(load_dir, tag, *args, **kwargs)
            # zero_to_fp32 does not know the swap files.
            path, client_state = super()._load_checkpoint(
                load_dir, tag, *args, **kwargs | {"load_optimizer_states": True}
            )
        if path is not None:
            self._load_zero_checkpoint(load_dir, tag, load_optimizer_states=False)
        return path, client_state

    def load_module_state_dict(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._has_our_stage_3():
            self._saved_config = checkpoint.get("ds_config", self._saved_config)
            if self._frozen_files is not None and self._frozen_files.parent.is_dir():
                self._check_sub_groups(checkpoint.get(PARAM_SHAPES))
            if fragments := checkpoint.get(FROZEN_PARAM_FRAGMENTS):
                checkpoint = checkpoint | {FROZEN_PARAM_FRAGMENTS: fragments | self._load_frozen(fragments)}
        super().load_module_state_dict(checkpoint, *args, **kwargs)

    def _get_all_zero_checkpoints(self, load_dir: str, tag: str) -> Any:
        state_dicts = super()._get_all_zero_checkpoints(load_dir, tag)
        # Not by the folder, which an earlier checkpoint may have left under the same tag.
        offload = (self._saved_config.get("zero_optimization") or {}).get("offload_optimizer") or {}
        if state_dicts and self._has_our_stage_3() and offload.get("device") == "nvme":
            group = CommGroup.of(self.optimizer.dp_process_group)
            missing = self._map_swap_files(state_dicts[group.rank], self._offloaded_tensors(load_dir, tag))
            if path := max(RankSync.of(group).collect(missing)):
                raise ArgumentError(f"The checkpoint was saved with NVMe offload, and {path} is missing or cut short.")
        return state_dicts

    def _must_read_weights_itself(self, load_dir: str, tag: str) -> bool:
        has_nvme = isinstance(self.optimizer, NvmeOptimizer) or self._offloaded_tensors(load_dir, tag).is_dir()
        return READS_WEIGHTS_OFFLINE and has_nvme and self._has_our_stage_3() and not self.load_universal_checkpoint()

    def _has_our_stage_3(self) -> bool:
        return isinstance(self.optimizer, Stage3Optimizer)

    def _offloaded_tensors(self, folder: str, tag: str, prefix: str = "") -> Path:
        rank = self.local_rank if self.use_node_local_storage() else self.global_rank
        return Path(folder, str(tag), "offloaded_tensors", f"{prefix}rank{rank:02}")

    def _check_sub_groups(self, saved: Any) -> None:
        """A swap file is padded, so its size does not tell."""
        own = self._get_zero_param_shapes()
        if saved is not None and [list(group.items()) for group in saved] != [list(group.items()) for group in own]:
            raise ArgumentError(
                "The checkpoint was saved with NVMe offload, and its trained parameters or their sub-groups differ "
                'from this engine\'s. Load it with the same model, number of ranks and "sub_group_size".'
            )

    def _load_frozen(self, fragments: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those that lie on NVMe, or did. Returns fragments with which DeepSpeed leaves them as they are."""
        done, missing = {}, []
        param: Any
        for name, param in self.module.named_parameters():
            if (saved := fragments.get(name)) is None or (saved.dim() and not disk.is_on_disk(param)):
                continue
            done[name] = param.ds_tensor
            if not saved.dim():  # the stand-in
                if self._frozen_files is None or not (path := self._frozen_files / f"{name}.pt").exists():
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

    def _map_swap_files(self, state_dict: dict[str, Any], folder: Path) -> str:
        """Returns the first file that is missing. A file has the number that its sub-group had when it was saved."""
        optimizer, masters = self.optimizer, state_dict[FP32_FLAT_GROUPS]
        states = state_dict[OPTIMIZER_STATE_DICT]["state"].values()
        tensors = [*masters, *(value for state in states for value in state.values() if hasattr(value, "ds_id"))]
        groups = {master.ds_id: group for group, master in enumerate(masters)}
        smallest = max(optimizer_utils.MIN_AIO_BYTES, get_aio_config(self._saved_config)["block_size"])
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
