"""The list of a checkpoint's files, by which a load knows that all are there and from one save."""

import os
import zlib
from pathlib import Path
from typing import Any, Literal

import pydantic

from ..errors import ArgumentError

NAME = "deepspeed_ext_manifest.json"
_SAMPLED = 1 << 16  # bytes at each end. The end of torch's zip files holds a checksum of each tensor.


class File(pydantic.BaseModel):
    rank: int  # that wrote it
    size: int
    checksum: int
    whole_checksum: int | None = None  # of a file that has none inside

    @classmethod
    def of(cls, path: Path, rank: int) -> "File":
        with path.open("rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(_SAMPLED)
            file.seek(max(size - _SAMPLED, len(head)))
            return cls(rank=rank, size=size, checksum=zlib.crc32(head + file.read()))

    def has_ends_of(self, other: "File") -> bool:
        return (self.size, self.checksum) == (other.size, other.checksum)


class Manifest(pydantic.BaseModel):
    version: Literal[1] = 1
    save: str  # a random name, which all parts of one save share
    files: dict[str, File]

    @classmethod
    def of(cls, save: str, written: list[tuple[str, Any]], folder: Path) -> "Manifest":
        """Lists what all ranks have written. Of a file that each node writes to its own disk, it lists this disk's."""
        files: dict[str, File] = {}
        for name, fields in written:
            file = File(**fields)
            if name not in files or ((folder / name).exists() and File.of(folder / name, 0).has_ends_of(file)):
                files[name] = file
        return cls(save=save, files=files)

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """Returns None for a checkpoint of DeepSpeed's or of an earlier release, also one written over ours."""
        try:
            manifest = cls.model_validate_json((folder / NAME).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except pydantic.ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise ArgumentError(f"{folder / NAME} is damaged, or from a later release ({cause}).") from None
        present = (name for name in manifest.files if name.endswith("_states.pt") and (folder / name).exists())
        problems = (manifest._problem(folder, name) for name in present)
        return None if next(problems, "") and all(problems) else manifest

    def check_file(self, folder: Path, name: str) -> None:
        if problem := self._problem(folder, name):
            raise ArgumentError(f"{folder / name} {problem}.")

    def _problem(self, folder: Path, name: str) -> str:
        if not (folder / name).exists():
            return "is missing"
        expected = self.files.get(name)
        found = File.of(folder / name, 0)
        if expected and found.size < expected.size:
            return f"is cut short: it has {found.size} of {expected.size} bytes"
        if expected and found.has_ends_of(expected):
            return ""
        return f"is from another save, or damaged. If you changed it on purpose, delete {NAME}"
