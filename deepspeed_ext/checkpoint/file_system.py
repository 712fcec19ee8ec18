"""Calls on files and folders that hold on network file systems and on mounted buckets too."""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

_AT_FDCWD, _RENAME_EXCHANGE, _SYNC_FILE_RANGE_WRITE = -100, 2, 2
_LIBC = ctypes.CDLL(None)
_REAL_FAILURES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)  # any other means that the file system lacks the call
_BUCKETS = ("s3fs", "gcsfuse", "rclone", "goofys", "geesefs", "blobfuse")  # they rename a folder file by file


def refresh(*paths: Path) -> None:
    """Makes this node forget what it knows of these names, and of those on the way, which may be a minute old."""
    for path in dict.fromkeys(each for end in paths for each in (*reversed(end.parents), end)):
        with contextlib.suppress(OSError):
            os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))  # NFS asks whether the folder has changed
        # FUSE looks the name up anew before it says that a folder cannot be linked. Without the dot, a symlink could.
        with contextlib.suppress(OSError):
            os.link(f"{path.parent}/.", path)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
        refresh(path)


def sync(*paths: Path) -> None:
    """Waits until files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno in _REAL_FAILURES and not path.is_dir():
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def flushing(path: Path) -> Iterator[None]:
    """Keeps the disk at work while the block writes the file, so that little is left for `sync`."""
    done = threading.Event()

    def flush() -> None:
        everything = ctypes.c_int64(0), ctypes.c_int64(0)
        while not (done.wait(0.005) or path.exists()):
            pass
        with contextlib.suppress(OSError, AttributeError), path.open("rb", buffering=0) as file:
            while not done.wait(0.005):
                _LIBC.sync_file_range(file.fileno(), *everything, _SYNC_FILE_RANGE_WRITE)

    thread = threading.Thread(target=flush, name="deepspeed_ext flush", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def move(source: Path, target: Path) -> None:
    """Replaces a small file in one step. A bucket with no renames does that too, when the copy is closed."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno in _REAL_FAILURES:
            raise
        shutil.copyfile(source, target)
        sync(target)


def duplicate(source: Path, target: Path) -> None:
    make_folder(target.parent)
    try:
        os.link(source, target)
    except FileExistsError:
        pass  # two ranks have written this file
    except OSError:
        shutil.copyfile(source, target)
    sync(target, target.parent)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, so that even DeepSpeed always finds one. Network file systems cannot."""
    rename = getattr(_LIBC, "renameat2", lambda *args: -1)
    return bool(rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def renames_folders(trial: Path) -> bool:
    """Whether it does so in one step, at this free name."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if trial.is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and mount.fstype.startswith("fuse") and any(name in mount.device + mount.fstype for name in _BUCKETS):
        return False
    trial.mkdir()
    (trial / "file").touch()  # some can rename an empty one
    try:
        trial.rename(f"{trial}.renamed")
    except OSError:
        return False
    return True


def hold(path: Path) -> BinaryIO:
    """Makes a file, and locks it until it is closed or the process ends."""
    path.touch()
    file = path.open("rb")
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)
    return file


def is_held(path: Path) -> bool:
    """False also where the file system has no locks."""
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
