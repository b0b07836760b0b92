"""One page as a file. `docs/cache.md` gives the format, which every later release must go on reading."""

import os
import re
import struct
from pathlib import Path

from xxhash import xxh3_128_digest

MAGIC, VERSION = b"TNDMPAGE", 1
HEADER = struct.Struct("<8sI4xQ16s16s8x")  # magic, version, length, name, checksum
FILE_NAME = re.compile(r"([0-9a-f]{32})\.(page|part)")


def path_of(folder: Path, name: bytes) -> Path:
    return folder / f"{name.hex()}.page"


def write_page(folder: Path, name: bytes, page: memoryview) -> None:
    """Raises `OSError`, and then leaves no file. It does not sync: what a crash tears fails its checksum."""
    path = path_of(folder, name)
    part = path.with_suffix(".part")
    try:
        with open(part, "wb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
            file.write(_header(name, page))
            file.write(page)
        part.replace(path)
    except OSError:
        part.unlink(missing_ok=True)
        raise


def read_page(folder: Path, name: bytes, page: memoryview) -> bool:
    """Fill `page`. False, with anything in it, unless the file is whole and is that page in this version."""
    try:
        with path_of(folder, name).open("rb") as file:
            header = file.read(HEADER.size)
            return file.readinto(page) == len(page) and not file.read(1) and header == _header(name, page)
    except OSError:
        return False


def _header(name: bytes, page: memoryview) -> bytes:
    return HEADER.pack(MAGIC, VERSION, len(page), name, xxh3_128_digest(page))
