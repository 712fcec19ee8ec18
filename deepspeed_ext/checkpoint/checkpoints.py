"""`save_checkpoint` and `load_checkpoint`."""

import functools
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from deepspeed.runtime.engine import DeepSpeedEngine

from ..comm.group import CommGroup
from ..log import announce
from ..optim.masters import Masters
from .folder import LATEST, read_latest
from .load import UNCHANGED, Load
from .ranks import Ranks
from .save import Save
from .survey import Options

_WRITERS_OF_TORCH_FILES = ("TorchCheckpointEngine", "FastCheckpointEngine", "DecoupledCheckpointEngine")


class Checkpoints:
    """Owns the save that an asynchronous writer is still busy with."""

    def __init__(self, masters: Masters, replicas: CommGroup, parts: CommGroup | None, timeout: float | None) -> None:
        """`replicas` are the data-parallel ranks, and `parts` those that hold the rest of this rank's model."""
        self._masters, self._replicas, self._parts, self._timeout = masters, replicas, parts, timeout
        self._pending: weakref.finalize | None = None

    def save(
        self,
        engine: DeepSpeedEngine,
        save_dir: Any,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        ranks = Ranks("save_checkpoint", [self._replicas, CommGroup.of(dist.group.WORLD)], self._timeout)
        writer, client_state = engine.checkpoint_engine, client_state or {}
        if not save_dir or not _writes_torch_files(engine):
            return DeepSpeedEngine.save_checkpoint(
                engine, save_dir, tag, client_state, save_latest, exclude_frozen_parameters
            )
        self.finish_pending()
        tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        engine._checkpoint_tag_validation(tag)
        save = Save(ranks, Path(save_dir), tag, save_latest)
        save.write(engine, client_state, exclude_frozen_parameters)
        if writer.is_decoupled():  # at the next update, or else before the process group or the process ends
            commit = functools.partial(writer.commit, writer.get_commit_info())
            self._pending = weakref.finalize(dist.group.WORLD, save.finish, commit)
        else:
            save.finish()
        if engine._optimizer_has_ckpt_event_epilogue():
            engine.optimizer.checkpoint_event_epilogue()
        return True

    def finish_pending(self) -> None:
        if self._pending is not None:
            self._pending()

    def load(self, engine: DeepSpeedEngine, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
        options = Options(*args, **kwargs)
        if engine.basic_optimizer is None:
            options = options._replace(load_optimizer_states=False)
        ranks = Ranks("load_checkpoint", [self._replicas, self._parts], self._timeout)
        self.finish_pending()
        if engine.checkpoint_engine is None:  # at stage 3 without an optimizer
            engine.checkpoint_engine = TorchCheckpointEngine()
        if engine.load_universal_checkpoint() or not _writes_torch_files(engine):
            return DeepSpeedEngine.load_checkpoint(engine, load_dir, tag, *options)
        # A kill may have left one disk's `latest` behind another's. Either names a whole checkpoint.
        load_dir = Path(load_dir)
        tags = ranks.together(lambda: read_latest(load_dir) if tag is None else None, UNCHANGED)
        if tag is None and (tag := next((each for each in tags if each is not None), None)) is None:
            announce(f"there is no {load_dir / LATEST}, so nothing is loaded. To load from there, give a tag.")
            return None, None
        result = Load(engine, self._masters, ranks, options).run(load_dir, str(tag))
        for param in engine.module.parameters():
            if getattr(param, "ds_secondary_tensor", None) is not None:  # hpZ's copy of the old weights
                param.ds_secondary_tensor = None
        return result


def _writes_torch_files(engine: DeepSpeedEngine) -> bool:
    return type(engine.checkpoint_engine).__name__ in _WRITERS_OF_TORCH_FILES
