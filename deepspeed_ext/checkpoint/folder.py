"""Puts a checkpoint's folder in place, all or nothing.

Note [Publishing]
A save is written into a hidden folder, and *sealed* there with its manifest. Only when it is sealed on every disk does
it replace the old checkpoint, and only when it has done so on every disk is the hidden folder deleted. So at any moment
one save is whole on all disks, in place or in a hidden folder. A load looks in both.

Where the tag's folder cannot be renamed, as in a bucket, the files go into it one by one, and the manifest last. If it
holds no checkpoint they are written there. Else they are copied from the sealed folder, which `latest` names meanwhile.
"""

import contextlib
import glob
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import ArgumentError, DeepSpeedExtError
from . import file_system, manifest
from .file_system import make_folder, sync
from .manifest import Manifest

LATEST = "latest"
_NEW, _OLD, _SEALED, _COPYING, _CLAIM = "new", "old", "sealed", "copying", "rank"
_LONGEST_NAME = 215  # of a tag's folder, in bytes, that leaves room in 255 for what a hidden name adds
# Exactly the names that DeepSpeed and we write. Any other file is the program's.
OWN_FILE = re.compile(
    r"""((zero_pp_rank_\d+_|(layer_\d+_)?expert_\d+_)?mp_rank_\d+_|layer_\d+(-[a-z]+_\d+)*-)model_states\.pt
    | ((bf16_)?zero_pp|expp)_rank_\d+_mp_rank_\d+_?optim_states\.pt
    | offloaded_tensors/((rank\d+/)?[^/]+\.swp|frozen_rank\d+/[^/]+\.pt)""",
    re.VERBOSE,
)


class Staging:
    """Owns one save's hidden folder, `work`. Of the ranks that share a disk, one leads.

    The public methods are the steps of a save, in order. All ranks finish each before any begins the next.
    """

    def __init__(self, save_dir: Path, tag: str, save: str, rank: int, save_latest: bool) -> None:
        file_system.refresh(save_dir / LATEST, save_dir / tag / manifest.NAME)
        self._save_dir, self._tag, self._target = save_dir.resolve(), tag or ".", (save_dir / tag).resolve()
        self._save, self._rank, self._save_latest = save, rank, save_latest
        target = self._target
        is_fixed = os.path.isdir(target) and (os.path.ismount(target) or not os.access(target.parent, os.W_OK))
        home = target if is_fixed or self._save_dir.is_relative_to(target) else target.parent
        self.work = home / f"{_hidden_name(target)}.{save}.saving"
        self.folder = self.work / _NEW
        self._claim: BinaryIO | None = None
        self._leads = self.can_rename = False
        self._spent: list[Path] = []  # the hidden folders that hold nothing of value any more

    def begin(self) -> tuple[bool, bool]:
        """Returns whether, for all that this rank knows, the tag's folder can be renamed, and has no checkpoint."""
        self._check_tag()
        make_folder(self._save_dir)
        make_folder(self.work.parent)
        can_rename = self.work.parent != self._target and not _holds_working_directory(self._target)
        try:
            self.work.mkdir()
        except FileExistsError:
            return can_rename, True
        self._claim = file_system.hold(self.work / f"{_CLAIM}{self._rank}")
        self._leads = True
        make_folder(self.work / _NEW)
        has_others = any(work != self.work and _is_live(work) for work in _work_folders(self._target))
        is_used = has_others or bool(_own_files(self._target)) or (self._target / "offloaded_tensors").exists()
        return can_rename and file_system.renames_folders(self.work / f"trial{self._rank}"), not is_used

    def make_room(self, answers: list[tuple[bool, bool]]) -> None:
        """Takes what `begin` has returned on all ranks."""
        self.can_rename, is_unused = map(all, zip(*answers, strict=True))
        if is_unused and not self.can_rename:
            self.folder = self._target
            make_folder(self._target)
        # In a bucket, `mkdir` can succeed on several nodes.
        if self._leads and any(int(claim.name[len(_CLAIM) :]) < self._rank for claim in _claims(self.work)):
            self._leads = False
            self.release()
        for work in self._abandoned() if self._leads else ():
            if (work / _NEW).exists() and not (work / _SEALED).exists():  # one without may be a moment old
                self._remove(work)

    def seal(self, written: list[tuple[str, Any]]) -> None:
        """Writes all that is left to write, so that a full disk can fail no later step."""
        if not self._leads:
            return
        if not _claims(self.work):
            raise DeepSpeedExtError(f"{self.work} has been deleted, perhaps by another job that saves under this tag")
        self._next_latest(self.work).write_bytes(os.fsencode(self._tag))
        listing = Manifest.of(self._save, written, self.folder).model_dump_json(exclude_none=True)
        (self.work / manifest.NAME).write_text(listing)
        (self.work / _SEALED).touch()
        sync(self.work / manifest.NAME, self._next_latest(self.work))
        file_system.move(self.work / manifest.NAME, self.folder / manifest.NAME)
        sync(self.folder, self.work, self.work.parent)

    def publish(self) -> bool:
        """Returns whether the files must be copied, for which it has then made room."""
        if not self._leads or self.folder == self._target or (self.can_rename and self._rename()):
            return False
        (self.work / _COPYING).touch()
        sync(self.work)
        if self._latest_names_the_tag():
            (detour := self.work / LATEST).write_bytes(os.fsencode(os.path.relpath(self.folder, self._save_dir)))
            sync(detour)
            file_system.move(detour, self._save_dir / LATEST)
            sync(self._save_dir)
        _delete_checkpoint(self._target)
        return True

    def copy(self, names: Iterable[str]) -> None:
        """Each rank copies the files that it wrote."""
        if (self.work / _COPYING).exists():
            file_system.refresh(self._target)
            for name in names:
                file_system.duplicate(self.folder / name, self._target / name)

    def commit(self, written: list[tuple[str, Any]]) -> None:
        """Points `latest` to the tag. From here on, no load looks into a hidden folder."""
        if not self._leads:
            return
        if (self.work / _COPYING).exists():
            present = {str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()}
            for name in [*present - {name for name, _ in written} - {manifest.NAME}, manifest.NAME]:
                (self._target / name).unlink(missing_ok=True)
                file_system.duplicate(self.folder / name, self._target / name)
        self._spent = [*self._abandoned(), self.work]
        replaced = [work / name for work in self._spent if (work / _SEALED).exists() for name in (_NEW, _OLD)]
        for folder in replaced:
            _give_back(folder, self._target)
        if self._save_latest or self._latest_names_the_tag():
            file_system.move(self._next_latest(self.work), self._save_dir / LATEST)
            sync(self._save_dir)
        for folder in replaced:
            (folder / manifest.NAME).unlink(missing_ok=True)

    def finish(self, names: Iterable[str]) -> None:
        """Freeing a large file takes a while, so each rank deletes those that its own have replaced."""
        for path in (self.work / folder / name for name in names for folder in (_NEW, _OLD)):
            with contextlib.suppress(OSError):
                path.unlink()
        file_system.refresh(self._save_dir / LATEST, self._target / manifest.NAME)
        if not self._leads:
            return
        for script in self.work.glob("*.py"):  # such as zero_to_fp32.py
            file_system.move(script, self._save_dir / script.name)
        for work in self._spent:
            self._remove(work)

    def abandon(self) -> None:
        """In place of `publish` and the steps after it."""
        if self._leads:
            if self.folder == self._target:
                with contextlib.suppress(OSError):
                    _delete_checkpoint(self._target)
            self._remove(self.work)

    def release(self) -> None:
        """From here on, other saves may delete the hidden folder."""
        if self._claim is not None:
            self._claim.close()

    def _check_tag(self) -> None:
        latest = self._save_dir / LATEST
        if self._save_latest and (self._target.is_relative_to(latest) or latest.is_dir()):
            raise ArgumentError(f"{latest} must be the file that names the newest tag, so it cannot be a tag's folder")
        if self._save_latest and self._tag != self._tag.strip():
            raise ArgumentError(f"the tag {self._tag!r} begins or ends with a space, which {latest} cannot hold")
        if self._target.exists() and not self._target.is_dir():
            raise ArgumentError(f"{self._target} is a file, so it cannot be a tag's folder")

    def _rename(self) -> bool:
        """Returns False, with the sealed folder where it was, if the file system refuses."""
        with contextlib.suppress(OSError):
            shutil.copymode(self._target, self.folder)
        try:
            try:
                self.folder.rename(self._target)
            except OSError:
                if not file_system.exchange(self.folder, self._target):
                    self._target.rename(self.work / _OLD)
                    self.folder.rename(self._target)
        except OSError:
            return False
        sync(self._target.parent)
        return True

    def _latest_names_the_tag(self) -> bool:
        named = (self._save_dir / (read_latest(self._save_dir) or LATEST)).resolve()
        return named == self._target or named.parent in _work_folders(self._target)

    def _next_latest(self, work: Path) -> Path:
        """Beside `latest`, because the tag may lead to another disk."""
        return self._save_dir / f"{work.name}.latest"

    def _abandoned(self) -> list[Path]:
        return [work for work in _work_folders(self._target) if work != self.work and not _is_live(work)]

    def _remove(self, work: Path) -> None:
        with contextlib.suppress(OSError):
            self._next_latest(work).unlink()
        with contextlib.suppress(OSError):  # first, so that no load takes what is half deleted for a checkpoint
            (work / _NEW / manifest.NAME).unlink()
        if work == self.work:
            self.release()  # NFS cannot delete an open file
        shutil.rmtree(work, ignore_errors=True)


def read_latest(folder: Path) -> str | None:
    file_system.refresh(latest := folder / LATEST)
    return latest.read_text("utf-8-sig", "surrogateescape").strip() if latest.is_file() else None


def candidates(load_dir: Path, tag: str) -> list[Path]:
    """The folders that may hold the checkpoint: its own, and what a killed save has left. See Note [Publishing]."""
    own = load_dir / tag
    works = [work for work in _work_folders(own.resolve()) if (work / _NEW / manifest.NAME).exists()]
    found = [work / _NEW for work in works]
    if os.path.exists(own):
        found.insert(len(found) if any((work / _COPYING).exists() for work in works) else 0, own)
    return found


def _hidden_name(target: Path) -> str:
    name = os.fsencode(target.name)
    return f".{target.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()}"


def _work_folders(target: Path) -> list[Path]:
    """The newest first."""
    pattern = f"{glob.escape(_hidden_name(target))}.{'[0-9a-f]' * 24}.saving"
    found = (home / name for home in (target.parent, target) for name in glob.glob(pattern, root_dir=home))
    return sorted(found, key=lambda work: work.name, reverse=True)


def _claims(work: Path) -> list[Path]:
    return list(work.glob(f"{_CLAIM}*"))


def _is_live(work: Path) -> bool:
    """Whether another job is still saving into it."""
    return any(map(file_system.is_held, _claims(work)))


def _holds_working_directory(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return Path.cwd().is_relative_to(folder)
    return False


def _own_files(folder: Path) -> list[Path]:
    paths = (*folder.glob("*"), *folder.glob("offloaded_tensors/**/*"))
    return [path for path in paths if OWN_FILE.fullmatch(str(path.relative_to(folder))) and not path.is_dir()]


def _delete_checkpoint(folder: Path) -> None:
    for path in (folder / manifest.NAME, *_own_files(folder)):
        path.unlink(missing_ok=True)
    for path in sorted(folder.glob("offloaded_tensors/**"), reverse=True):
        with contextlib.suppress(OSError):
            path.rmdir()


def _give_back(old: Path, target: Path) -> None:
    """Moves the program's files out of a folder that has been replaced, unless they have been written anew."""
    for name in _programs_files(old, target, ""):
        make_folder((target / name).parent)
        (old / name).rename(target / name)


def _programs_files(old: Path, target: Path, prefix: str) -> Iterator[str]:
    for path in list((old / prefix).glob("*")):
        name = prefix + path.name
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder and ((target / name).is_dir() or re.fullmatch(r"offloaded_tensors(/\w*rank\d+)?", name)):
            yield from _programs_files(old, target, f"{name}/")
        elif is_folder or not (name == manifest.NAME or OWN_FILE.fullmatch(name) or os.path.lexists(target / name)):
            yield name
