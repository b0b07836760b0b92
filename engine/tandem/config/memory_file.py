"""A file in memory, which needs no writable folder."""

import ctypes
import os
from typing import BinaryIO

CLOSE_ON_EXEC = 1


def memory_file(name: str) -> BinaryIO:
    """It asks the C library, since conda's builds of Python lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), CLOSE_ON_EXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return open(descriptor, "w+b")
