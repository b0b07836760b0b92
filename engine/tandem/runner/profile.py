"""Recording what the host and the device do."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch


@contextlib.contextmanager
def trace_to(file: Path, stacks: bool = False, shapes: bool = False) -> Iterator[None]:
    """A torch trace, which Perfetto opens."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with torch.profiler.profile(with_stack=stacks, record_shapes=shapes) as profiler:
        yield
    profiler.export_chrome_trace(str(file))
