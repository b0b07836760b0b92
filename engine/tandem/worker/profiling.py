"""The `profile` command: records a live worker's next steps. The worker alone chooses the file's name."""

import os
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from tandem.protocol.commands import ProfileArguments
from tandem.worker.command_runner import STILL, CommandError, Steps, on_thread

if TYPE_CHECKING:
    from tandem.worker.loop import Loop

SUFFIXES = {"trace": ".json", "memory": ".pickle"}


def profile(loop: "Loop", arguments: ProfileArguments) -> Steps:
    from tandem.runner.profile import start_recording

    if loop.settings.profile_dir is None:
        raise CommandError("profiling is off: set `engine.profileDir` (--profile-dir)")
    if sum(running.command.name == "profile" for running in loop.commands.running) > 1:
        raise CommandError("this worker is being profiled already")
    if arguments.kind != "trace" and not loop.runner.pages.is_cuda:
        raise CommandError(f"a profile of kind `{arguments.kind}` needs a GPU: use `trace`")
    folder = Path(loop.settings.profile_dir).expanduser().absolute()
    stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
    file = folder / f"{arguments.kind}-{stamp}-{os.getpid()}{SUFFIXES.get(arguments.kind, '')}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file.touch()  # the trace's writer would only log a failure
        file.unlink()
    except OSError as error:
        raise CommandError(f"cannot write to `engine.profileDir` (--profile-dir): {error}") from None

    engine = loop.engine
    yield STILL
    stop = start_recording(arguments.kind, arguments.stacks, arguments.shapes)
    first, deadline = engine.launches, monotonic() + arguments.seconds
    yield lambda: engine.launches >= first + arguments.steps or monotonic() > deadline
    yield STILL
    steps, save = engine.launches - first, stop()
    if save is None:
        return {"steps": steps}
    yield from on_thread(loop, lambda: save(file))
    return {"steps": steps, "file": str(file)}
