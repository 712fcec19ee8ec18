"""Finds what a checkpoint holds for the whole layout."""

import functools
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from ...errors import ArgumentError
from ...optim import checkpoint
from ...patching import replaced
from . import resizing
from .wrappers import KEY, WholeWrapper

_FROZEN = "frozen_param_fragments"


class WholeCheckpoints(DeepSpeedEngine):
    def _get_all_ckpt_names(self, checkpoints_path: str, tag: str) -> list[str]:
        """ZeRO-3 has a model file for each rank that saved. Any will do for one that is new."""
        names = super()._get_all_ckpt_names(checkpoints_path, tag)
        if names or not isinstance(self.optimizer, WholeWrapper):
            return list(names)
        with replaced(self, load_universal_checkpoint=lambda: True):  # which looks for the first rank's
            return list(super()._get_all_ckpt_names(checkpoints_path, tag))

    def load_module_state_dict(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._recuts_frozen_parameters(checkpoint.get("dp_world_size", self.seq_dp_world_size)):
            checkpoint = checkpoint | {_FROZEN: None}  # they follow with the fp32 weights
        super().load_module_state_dict(checkpoint, *args, **kwargs)

    def _recuts_frozen_parameters(self, saved_size: int | None) -> bool:
        is_whole = isinstance(self.optimizer, WholeWrapper)
        return bool(is_whole and self.zero_optimization_partition_weights() and saved_size != self.seq_dp_world_size)

    def _load_frozen_parameters(self, load_dir: str, tag: str) -> None:
        names = [self._get_ckpt_name(load_dir, tag, None, rank) for rank in range(self.loaded_checkpoint_dp_world_size)]
        if all(saved := [resizing.read_lazily(name)[_FROZEN] for name in names]):
            checkpoint = {"module": {}, _FROZEN: resizing.frozen_fragments(self.module, saved)}
            super().load_module_state_dict(checkpoint, custom_load_fn=lambda src, dst: None)

    def _load_zero_checkpoint(self, load_dir: str, tag: str, load_optimizer_states: bool = True) -> bool:
        load = functools.partial(super()._load_zero_checkpoint, load_dir, tag, load_optimizer_states)
        read = self._get_all_zero_checkpoints
        if self.loaded_checkpoint_dp_world_size != self.seq_dp_world_size:
            if (resized := self._resized(load_dir, tag, load_optimizer_states)) is None:
                return bool(load())
            if self._recuts_frozen_parameters(self.loaded_checkpoint_dp_world_size):
                self._load_frozen_parameters(load_dir, tag)
            size = self.seq_dp_world_size
            with replaced(self, loaded_checkpoint_dp_world_size=size, _get_all_zero_checkpoints=lambda *_: resized):
                return bool(load())

        def read_and_check(load_dir: str, tag: str) -> Any:
            state_dicts = read(load_dir, tag)
            own = state_dicts[torch.distributed.get_rank(self.optimizer.dp_process_group)] if state_dicts else {}
            if load_optimizer_states and KEY in own:
                self._make_own(own, load_dir, tag)
            return state_dicts

        with replaced(self, _get_all_zero_checkpoints=read_and_check):
            return bool(load())

    def _make_own(self, state_dict: dict[str, Any], load_dir: str, tag: str) -> None:
        if not isinstance(self.optimizer, WholeWrapper):
            raise ArgumentError(
                f"The checkpoint holds {state_dict[KEY]['optimizer']}'s state for whole parameters, and this engine's "
                'optimizer has flat slices. Build it with "optimizer_layout": "whole", or pass '
                "load_optimizer_states=False."
            )
        whole = self.optimizer.whole
        checkpoint.check(whole, state_dict[KEY])
        if not checkpoint.is_own_part(whole, state_dict[KEY]):
            if self.has_moe_layers:  # the experts on other ranks have the same names
                raise ArgumentError("With experts, the optimizer's groups must be as they were in the checkpoint.")
            state_dict[KEY] = checkpoint.own_part(whole, [saved[KEY] for saved in self._read_all(load_dir, tag)])

    def _resized(self, load_dir: str, tag: str, with_state: bool) -> list[dict[str, Any]] | None:
        """None for a checkpoint that DeepSpeed must load or refuse."""
        wrapper = self.optimizer
        if not isinstance(wrapper, WholeWrapper) or self.has_moe_layers or self.load_universal_checkpoint():
            return None
        saved = self._read_all(load_dir, tag)
        if not saved or KEY not in saved[0]:
            return None
        checkpoint.check(wrapper.whole, saved[0][KEY], with_state)
        state_dict = resizing.state_dict_from(wrapper, saved)
        state_dict[KEY] = checkpoint.own_part(wrapper.whole, [each[KEY] for each in saved])
        return [state_dict] * self.seq_dp_world_size

    def _read_all(self, load_dir: str, tag: str) -> list[dict[str, Any]]:
        def read(names: list[str]) -> list[dict[str, Any]]:
            return [resizing.read_lazily(name)["optimizer_state_dict"] for name in names]

        with replaced(self, _get_all_zero_checkpoint_state_dicts=read):
            return super()._get_all_zero_checkpoints(load_dir, tag) or []
