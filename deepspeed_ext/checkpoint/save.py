"""One save: DeepSpeed writes its files, and the ranks then put them in place together. See Note [Publishing]."""

import contextlib
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.engine import DeepSpeedEngine

from ..errors import DeepSpeedExtError
from ..patching import replaced
from ..zero3 import disk
from . import checksums
from .file_system import flushing, sync
from .folder import Staging
from .manifest import File
from .ranks import Ranks
from .saved import offloaded_folder

_UNCHANGED = "Earlier checkpoints are as they were."
_WRITTEN = "The new checkpoint is whole, and load_checkpoint() finds it by its tag."


class Save:
    """Owns the list of the files that this rank has written. With an asynchronous writer it outlives the call."""

    def __init__(self, ranks: Ranks, save_dir: Path, tag: str, save_latest: bool) -> None:
        self._ranks, self._rank = ranks, torch.distributed.get_rank()
        name = ranks.collect(f"{time.time_ns():016x}{secrets.token_hex(4)}")[0]
        self._staging = Staging(save_dir, tag, name, self._rank, save_latest)
        self._paths: list[Path] = []
        self._written: list[dict[str, Any]] = []  # by each rank

    def write(self, engine: DeepSpeedEngine, client_state: dict[str, Any], exclude_frozen_parameters: bool) -> None:
        staging, writer = self._staging, engine.checkpoint_engine
        write_file = writer.save

        def note_and_write(state_dict: Any, path: str) -> None:
            self._paths.append(Path(path))
            # A bucket would upload the file at each flush.
            with flushing(Path(path)) if staging.can_rename else contextlib.nullcontext():
                write_file(state_dict, path)

        def write_all() -> dict[str, Any]:
            # The gather in the epilogue would hang if one rank has raised, and so would the barriers.
            with (
                replaced(engine, _optimizer_has_ckpt_event_epilogue=lambda: False),
                replaced(engine, _checkpoint_tag_validation=lambda tag: None),
                replaced(writer, save=note_and_write),
                replaced(comm, barrier=lambda *args, **kwargs: None),
            ):
                place = str(staging.work), str(staging.folder)  # it joins the two, and puts its scripts into the first
                DeepSpeedEngine.save_checkpoint(engine, *place, client_state, False, exclude_frozen_parameters)
            self._paths += offloaded_folder(staging.folder, storage_rank(engine)).rglob("*.swp")
            if not exclude_frozen_parameters:
                self._write_frozen(engine.module, offloaded_folder(staging.folder, storage_rank(engine), "frozen_"))
            return {} if writer.is_decoupled() else self._sync_files()

        answers = self._step(staging.begin)
        self._step(lambda: staging.make_room(answers))
        self._written = self._step(write_all)

    def finish(self, await_writer: Callable[[], object] | None = None) -> None:
        staging = self._staging
        if await_writer:
            with replaced(comm, barrier=lambda *args, **kwargs: None):
                self._step(await_writer)
            self._written = self._step(self._sync_files)
        written = [item for own in self._written for item in own.items()]
        names = [str(path.relative_to(staging.folder)) for path in self._paths]
        self._step(lambda: staging.seal(written))
        try:
            if any(self._late_step(staging.publish)):
                self._late_step(lambda: staging.copy(names))
            self._late_step(lambda: staging.commit(written))
            self._late_step(lambda: staging.finish(names))
        finally:
            staging.release()

    def _late_step(self, work: Callable[[], Any]) -> list[Any]:
        return self._ranks.together(lambda: self._naming_the_file(work), _WRITTEN)

    def _step(self, work: Callable[[], Any]) -> list[Any]:
        try:
            return self._ranks.together(lambda: self._naming_the_file(work), _UNCHANGED)
        except Exception:
            self._staging.abandon()
            with contextlib.suppress(DeepSpeedExtError):  # a rank has died
                self._ranks.collect(None)
            raise

    def _naming_the_file(self, work: Callable[[], Any]) -> Any:
        """Runs `work`. torch reports a full disk as an "unexpected pos", and names no file."""
        try:
            return work()
        except DeepSpeedExtError:
            raise
        except (OSError, RuntimeError) as error:
            place = getattr(error, "filename", None) or (self._paths or [self._staging.work])[-1]
            is_full = self._staging.work.exists() and shutil.disk_usage(self._staging.work).free < 1 << 20
            cause = "the disk is full" if is_full else error
            raise DeepSpeedExtError(f"cannot write {place}: {cause}") from error

    def _write_frozen(self, model: torch.nn.Module, folder: Path) -> None:
        """Saves the frozen weights on NVMe, which DeepSpeed leaves out. Together they may not fit in memory."""
        for name, param in model.named_parameters():
            if disk.is_on_disk(param) and not param.requires_grad:
                folder.mkdir(parents=True, exist_ok=True)
                self._paths.append(folder / f"{name}.pt")
                torch.save(disk.partition_of(param), self._paths[-1])

    def _sync_files(self) -> dict[str, Any]:
        files = {}
        for path in self._paths:
            file = File.of(path, self._rank)
            file.whole_checksum = None if checksums.has_own_checksums(path) else checksums.of_whole(path)
            files[str(path.relative_to(self._staging.folder))] = file.model_dump()
        sync(*self._paths, *{path.parent for path in self._paths})
        return files


def storage_rank(engine: DeepSpeedEngine) -> int:
    """The number under which this rank's NVMe files are kept."""
    return int(engine.local_rank if engine.use_node_local_storage() else engine.global_rank)
