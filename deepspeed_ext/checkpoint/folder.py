"""Puts a checkpoint's folder in place, all or nothing.

Note [Publishing]
A save is written into a hidden folder beside its place, and *sealed* there with its manifest. Only when it is sealed
on every disk does it replace the old folder, and only when it has done so on every disk is the old one deleted. So at
any moment one save is whole on all disks, in place or in a hidden folder. A load looks in both.
"""

import contextlib
import ctypes
import glob
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import manifest
from .manifest import Manifest

_NEW, _OLD, _SEALED = "new", "old", "sealed"
_OWN_FILES = ("*model_states.pt", "*optim_states.pt", "offloaded_tensors", ".*.saving")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Staging:
    """Owns one save's hidden folder. Of the ranks that share a disk, the one that has made the folder leads."""

    def __init__(self, save_dir: Path, tag: str, save: str) -> None:
        self._save_dir, self._tag, self._target = save_dir.resolve(), tag, (save_dir / tag).resolve()
        self.work = self._target.with_name(f".{self._target.name}.{save}.saving")
        self.folder = self.work / _NEW
        self._next_latest = self._save_dir / f"{self.work.name}.latest"
        self._leads = False

    def begin(self) -> None:
        self._save_dir.mkdir(parents=True, exist_ok=True)
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.work.mkdir()
            self._leads = True
        self.folder.mkdir(exist_ok=True)
        for work in _work_folders(self._target) if self._leads else ():
            if work != self.work and not (work / _SEALED).exists():
                self._remove(work)  # a killed save's, and the disk may need the room

    def seal(self, save: str, written: list[tuple[str, Any]]) -> None:
        """Writes all that is left to write, so that a full disk can fail no later step."""
        if self._leads:
            _write(self._next_latest, self._tag)
            _write(self.work / manifest.NAME, Manifest.of(save, written, self.folder).model_dump_json())
            (self.work / _SEALED).touch()
            (self.work / manifest.NAME).rename(self.folder / manifest.NAME)
            sync(self.folder, self.work, self.work.parent)

    def publish(self) -> None:
        if not self._leads:
            return
        if not self._target.exists():
            self.folder.rename(self._target)
        else:
            shutil.copymode(self._target, self.folder)
            if not _exchange(self.folder, self._target):
                self._target.rename(self.work / _OLD)
                self.folder.rename(self._target)
        sync(self._target.parent)

    def finish(self, save_latest: bool) -> None:
        """Points `latest` to the new folder, and deletes the old one but for what the program has put there."""
        if not self._leads:
            return
        for work in _work_folders(self._target):
            for path in (*work.glob(f"{_NEW}/*"), *work.glob(f"{_OLD}/*")):
                if not any(map(path.match, _OWN_FILES)) and not os.path.lexists(self._target / path.name):
                    path.rename(self._target / path.name)
        if save_latest:
            self._next_latest.replace(self._save_dir / "latest")
            sync(self._save_dir)
        for script in self.work.glob("*.py"):  # such as zero_to_fp32.py
            shutil.move(script, self._save_dir / script.name)
        for work in _work_folders(self._target):
            self._remove(work)

    def abandon(self) -> None:
        if self._leads:
            self._remove(self.work)

    def _remove(self, work: Path) -> None:
        (self._save_dir / f"{work.name}.latest").unlink(missing_ok=True)
        for folder in (_NEW, _OLD):  # first, so that no load takes what is half deleted for a checkpoint
            (work / folder / manifest.NAME).unlink(missing_ok=True)
        shutil.rmtree(work, ignore_errors=True)


def candidates(load_dir: Path, tag: str) -> Iterator[Path]:
    """The folders that may hold the checkpoint: its own, and what a killed save has left. See Note [Publishing]."""
    if (load_dir / tag).exists():
        yield load_dir / tag
    for work in _work_folders((load_dir / tag).resolve()):
        if (work / _NEW / manifest.NAME).exists():
            yield work / _NEW


def sync(*paths: Path) -> None:
    """Waits until files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():  # not all can sync one
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _work_folders(target: Path) -> list[Path]:
    """The newest first."""
    return sorted(target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 24}.saving"), reverse=True)


def _write(path: Path, text: str) -> None:
    path.write_text(text)
    sync(path)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, so that even DeepSpeed always finds one. Network file systems cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", lambda *args: -1)
    return bool(rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
