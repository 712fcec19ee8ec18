"""Appends lines to a file, and never lets that end training."""

import os
from pathlib import Path

from ..log import warn


class LogFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_failing = False

    def append(self, line: str) -> None:
        try:
            self._write(line.encode())
        except (OSError, ValueError) as error:
            if not self._is_failing:
                warn(f"the monitor cannot write to {self._path} ({error}). Training goes on, and it keeps trying.")
            self._is_failing = True
        else:
            self._is_failing = False

    def _write(self, data: bytes) -> None:
        # Opened each time, so that a file which was moved or a disk which was cleared is picked up again.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            size = os.fstat(descriptor).st_size
            if size and os.pread(descriptor, 1, size - 1) != b"\n":  # a killed run or a full disk cut the last line
                data = b"\n" + data
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)
