"""Looks at a checkpoint before anything changes: whether it is all there, fits the engine, and is cut as it is."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.checkpoint import constants as keys
from deepspeed.runtime.engine import DeepSpeedEngine

from ..errors import ArgumentError, UnsupportedError
from ..optim import checkpoint as whole_format
from ..optim import flat_files
from ..zero3 import disk
from .fit import check_ties
from .folder import OWN_FILE
from .reshard import WITHOUT_STATE
from .save import storage_rank
from .saved import ALIGNMENT, Saved


class Options(NamedTuple):
    """The arguments of `load_checkpoint` after the tag."""

    load_module_strict: bool = True
    load_optimizer_states: bool = True
    load_lr_scheduler_states: bool = True
    load_module_only: bool = False
    custom_load_fn: Callable[..., Any] | None = None


class Survey:
    """Opens this rank's files, and raises if they cannot be loaded. `is_as_saved`: DeepSpeed can load them itself."""

    def __init__(self, engine: DeepSpeedEngine, place: Path, options: Options) -> None:
        self._engine, self._options = engine, options
        self._wrapper, self._stage = engine.optimizer, int(engine.zero_optimization_stage())
        self.params: dict[str, Any] = dict(engine.module.named_parameters())
        self._whole: Any = getattr(self._wrapper, "whole", None)
        trains = engine.basic_optimizer is not None and not options.load_module_only
        self.with_state, self._wants_masters = trains and options.load_optimizer_states, trains and self._stage > 0
        rank = torch.distributed.get_rank(engine.seq_data_parallel_group)
        own_file = Path(engine._get_ckpt_name("", "")).name
        saved = self.saved = Saved(place, own_file, rank, storage_rank(engine))
        self._require_files_read_later()
        self.uses_zero_files = saved.is_partitioned or (saved.has_zero_files and self._wants_masters)
        if saved.parts != engine.mp_world_size:
            if self.uses_zero_files or self._stage == 3:
                raise UnsupportedError(
                    f"the checkpoint's model parallelism has {saved.parts} parts, and this engine's "
                    f"{engine.mp_world_size}. Convert it with DeepSpeed's ds_to_universal.py"
                )
            self.is_as_saved = True
            return
        saved.open_own_part()
        if saved.is_partitioned and not options.custom_load_fn:
            check_ties(saved.model.get("shared_params") or {}, engine.module, options.load_module_strict)
        if self.with_state:
            self._check_state()
        has_schedule = options.load_lr_scheduler_states and not options.load_module_only and engine.lr_scheduler
        if has_schedule and saved.model["lr_scheduler"] is None:
            raise ArgumentError("the checkpoint has no scheduler's state. Pass load_lr_scheduler_states=False")
        self.is_as_saved = self._is_as_saved()

    def _require_files_read_later(self) -> None:
        """Those of a pipeline's layers, of experts and of another model parallelism, which only DeepSpeed opens."""
        saved, engine, size = self.saved, self._engine, torch.distributed.get_world_size()
        if saved.manifest:
            names = [name for name, file in saved.manifest.files.items() if file.rank % size == engine.global_rank]
        else:
            names = [path.name for path in saved.folder.glob("*_states.pt") if OWN_FILE.fullmatch(path.name)]
        kinds = {"layer_": True, "expert_": True, "expp_": self.with_state}
        kinds["mp_rank_"] = saved.parts != engine.mp_world_size
        for name in names:
            if any(name.startswith(kind) and is_read for kind, is_read in kinds.items()):
                saved.require(name)

    def steps(self) -> tuple[int, int | None]:
        """The engine's and the optimizer's. Without a manifest, only they can tell that files are of several saves."""
        saved = self.saved
        is_flat = self.with_state and self._stage > 0 and whole_format.KEY not in saved.optimizer(saved.rank)
        return saved.model["global_steps"], saved.optimizer_steps() if is_flat and not saved.manifest else None

    def _check_state(self) -> None:
        saved = self.saved
        if saved.has_zero_files != (self._stage > 0):
            raise ArgumentError(f"optimizer state cannot move between stage 0 and the other stages. {WITHOUT_STATE}")
        state = saved.optimizer(saved.rank) if self._stage else saved.model["optimizer"]
        if state is not None and hasattr(self._wrapper, "train_also"):
            self._wrapper.train_also(
                [*flat_files.late_of(state.get(flat_files.KEY)), *(saved.places if self._stage else ())]
            )
        if state is None:
            if not self._engine.has_moe_layers:  # whose state has files of its own
                raise ArgumentError(f"the checkpoint has no optimizer state. {WITHOUT_STATE}")
        elif whole_format.KEY in state and self._whole is None:
            raise ArgumentError(
                f"the checkpoint holds {state[whole_format.KEY]['optimizer']}'s state for whole parameters, and this "
                f'engine\'s optimizer has flat slices. Build it with "optimizer_layout": "whole". {WITHOUT_STATE}'
            )
        elif whole_format.KEY in state:
            whole_format.check(self._whole, state[whole_format.KEY])
        elif not self._stage and self._whole is None:
            self._check_stage_0_state(state)

    def _check_stage_0_state(self, state: dict[str, Any]) -> None:
        own = self._wrapper.state_dict()
        forms = [[key for key in each if key.startswith("fp32_groups")] for each in (state, own)]
        inner = [each.get(keys.OPTIMIZER_STATE_DICT, each) for each in (state, own)]
        sizes = [[len(group["params"]) for group in each.get("param_groups", ())] for each in inner]
        if forms[0] != forms[1] or sizes[0] != sizes[1]:
            self.check_model()  # the likelier cause
            raise ArgumentError(f"the optimizer that saved had another precision or other groups. {WITHOUT_STATE}")

    def _is_as_saved(self) -> bool:
        saved, engine, wrapper = self.saved, self._engine, self._wrapper
        if engine.has_moe_layers:  # the experts on other ranks have the same names
            if self.uses_zero_files and (saved.size != engine.seq_dp_world_size or not self._has_own_whole_state()):
                raise UnsupportedError("a model with experts must resume with the ranks and the groups that saved it")
            return True
        fragments = saved.model.get(keys.FROZEN_PARAM_FRAGMENTS)
        frozen = [name for name, param in self.params.items() if not param.requires_grad]
        is_frozen_alike = fragments is None or all(name in fragments for name in frozen)
        if not self.uses_zero_files:
            return self._stage < 3 and not self._wants_masters and (is_frozen_alike or self._has_other_names())
        if engine.basic_optimizer is None or not self._stage or saved.is_partitioned != (self._stage == 3):
            return False
        state = saved.optimizer(saved.rank)
        on_nvme = saved.has_swap_files or engine.zero_nvme_offload_optimizer()
        if saved.is_partitioned:
            on_nvme |= any(map(disk.is_on_disk, self.params.values()))
            on_nvme |= not all(fragment.dim() for fragment in (fragments or {}).values())
        by_order = self._has_other_names()  # as DeepSpeed goes
        own_shapes, saved_shapes = (
            [[(by_order or name, torch.Size(shape)) for name, shape in flat.items()] for flat in flats]
            for flats in (engine._get_zero_param_shapes(), saved.model[keys.PARAM_SHAPES])
        )
        if not by_order and not (is_frozen_alike and self.with_state and not saved.is_elastic):
            return False
        paddings = state.get(ALIGNMENT) or [], getattr(wrapper, "round_robin_bit16_padding", [])
        return (
            not on_nvme
            and wrapper.fits(state)
            and (saved.size, saved_shapes) == (engine.seq_dp_world_size, own_shapes)
            and (keys.ZERO_STAGE in state) == hasattr(wrapper, "partition_gradients")
            and (paddings[0] == paddings[1] or not any(any(group) for each in paddings for group in each))
            and self._has_own_whole_state()
        )

    def _has_other_names(self) -> bool:
        """Whether the model's parameters have been renamed since, as by a wrapper around it."""
        return any(name not in self.params for flat in self.saved.model.get(keys.PARAM_SHAPES) or () for name in flat)

    def _has_own_whole_state(self) -> bool:
        state = self.saved.optimizer(self.saved.rank).get(whole_format.KEY)
        return not self.with_state or state is None or whole_format.is_own_part(self._whole, state)

    def model_state(self) -> dict[str, Any] | None:
        """What the model's `load_state_dict` gets. Weights that are copied in pieces stand in for themselves."""
        state = self.saved.model["module"]
        if state is None or (self._stage < 3 and not self.saved.is_partitioned):
            return state
        params = dict(self._engine.module.named_parameters(remove_duplicate=False))
        state = copy.copy(state)
        state.update({name: params[name].data for name in state.keys() & params.keys()})
        return state

    @torch.no_grad()
    def check_model(self) -> None:
        """Tries a load that looks as if it would fail, and takes it back. The model's hooks may yet make it fit."""
        model, options, state = self._engine.module, self._options, self.model_state()
        is_plain = self.saved.parts == self._engine.mp_world_size and not self._engine.has_moe_layers
        if state is None or options.custom_load_fn or not is_plain:
            return
        own = model.state_dict()
        shapes = [{name: getattr(value, "shape", None) for name, value in each.items()} for each in (own, state)]
        differing = {name for name, _ in shapes[0].items() ^ shapes[1].items()}
        if not (differing if options.load_module_strict else differing & own.keys() & state.keys()):
            return
        backup = {name: value.to("cpu", copy=True) for name, value in own.items() if torch.is_tensor(value)}
        try:
            model.load_state_dict(state, strict=options.load_module_strict)
        except RuntimeError as error:
            raise ArgumentError(f"the checkpoint does not fit the model: {error}") from error
        finally:
            for name, value in backup.items():
                own[name].copy_(value)
