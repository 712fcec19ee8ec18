"""Finds damage in a file. `torch.save` writes a zip file with a CRC-32 for each record, but `torch.load` ignores it."""

import os
import struct
import zipfile
from pathlib import Path
from typing import BinaryIO

import torch
from zlib_ng import zlib_ng  # several times as fast as zlib, which would take a third of a load's time

_CHUNK = 1 << 18  # fits the CPU's cache
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding that come before the data


def has_own_checksums(written: Path) -> bool:
    return written.suffix == ".pt" and torch.serialization.get_crc32_options() and zipfile.is_zipfile(written)


def of_whole(path: Path) -> int:
    with path.open("rb") as file:
        return _of_next(file, os.fstat(file.fileno()).st_size)


def check_records(path: Path, with_tensors: bool) -> None:
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        records = archive.infolist()
        if not any(record.CRC for record in records):  # the program has turned them off
            return
        for record in records:
            if not with_tensors and record.filename.split("/")[1:2] == ["data"]:
                continue
            archive.open(record).close()  # which checks the header
            file.seek(record.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
            if _of_next(file, record.file_size) != record.CRC:
                raise zipfile.BadZipFile(f"{record.filename} does not have its CRC-32")


def _of_next(file: BinaryIO, size: int) -> int:
    checksum = 0
    while size and (chunk := file.read(min(size, _CHUNK))):
        checksum, size = zlib_ng.crc32(chunk, checksum), size - len(chunk)
    return checksum
