"""Recording what the host and the device do."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path

import torch


@contextlib.contextmanager
def trace_to(file: Path, stacks: bool = False, shapes: bool = False) -> Iterator[None]:
    """A torch trace, which Perfetto opens."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with torch.profiler.profile(with_stack=stacks, record_shapes=shapes) as profiler:
        yield
    profiler.export_chrome_trace(str(file))


Save = Callable[[Path], object]


def start_recording(kind: str, stacks: bool, shapes: bool) -> Callable[[], Save | None]:
    """Returns what stops it, on this thread. That returns what writes its file, if any, on any thread."""
    if kind == "nsight":  # for `nsys profile --capture-range=cudaProfilerApi`
        torch.cuda.profiler.start()
        return torch.cuda.profiler.stop
    if kind == "memory":
        torch.cuda.memory._record_memory_history(max_entries=100_000)
        return _stop_memory
    profiler = torch.profiler.profile(with_stack=stacks, record_shapes=shapes)
    profiler.start()

    def stop() -> Save:
        profiler.stop()
        return lambda file: profiler.export_chrome_trace(str(file))

    return stop


def _stop_memory() -> Save:
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(enabled=None)
    return lambda file: file.write_bytes(pickle.dumps(snapshot))
