"""One run of a router or worker. Nothing that it starts outlives it, or us.

It runs in a process group with a guard: a shell that waits for the end of a pipe which only we hold, and
then kills the group. The kernel closes that pipe however we end, so even our SIGKILL leaves nothing, not
even a worker's compilers. The group also keeps a terminal's Ctrl-C for us, who stop children in order.
"""

import asyncio
import os
import re
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

from tandem.config.errors import SETUP_EXIT_CODE, SETUP_PREFIX

GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]
BAR = re.compile(r"\r([^\r|]*): +(\d+)%\|[^\r]*")  # one drawing of a tqdm bar, as of a download from the hub


class Child:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, process_group=0)
        self._output, writer = os.pipe()
        self._process = subprocess.Popen(
            command,
            env={**env, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            process_group=self._guard.pid,
        )
        os.close(writer)
        self.bar = ""  # how far a bar that it is drawing has come
        self._say = say
        self._unfinished = b""
        self._error: list[str] = []
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def setup_error(self) -> str | None:
        """After `close`: the message of the SetupError that it ended on."""
        if self._process.returncode == SETUP_EXIT_CODE and self._error:
            return "\n".join(self._error).strip()
        return None

    @property
    def ending(self) -> str:
        """After `close`: how it ended, in words."""
        code = self._process.returncode
        if self._error:
            return f"ended: {' '.join(self._error).strip()}"
        return (
            f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )

    def terminate(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        """Kill what is left of it, and pass on its last words."""
        os.killpg(self._guard.pid, signal.SIGKILL)  # the guard is not reaped yet, so the id is still ours
        self._guard.communicate()
        self._process.kill()
        self._process.wait()
        while self._read():
            pass
        self._line(self._unfinished)
        asyncio.get_running_loop().remove_reader(self._output)
        os.close(self._output)

    def _read(self) -> bool:
        try:
            data = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return False
        if not data:
            asyncio.get_running_loop().remove_reader(self._output)
        *lines, unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            self._line(line)
        self._unfinished = unfinished[-(1 << 16) :]
        drawings = BAR.findall(self._unfinished.decode(errors="replace"))
        self.bar = "{}, {}%".format(*drawings[-1]).lower() if drawings else ""
        return bool(data)

    def _line(self, raw: bytes) -> None:
        line = BAR.sub("", raw.decode(errors="replace")).rstrip().rpartition("\r")[2]
        if self._error or SETUP_PREFIX in line:
            # Held back: every child meets the same error, and the user should read it once.
            self._error.append(line.split(SETUP_PREFIX, 1)[-1])
        elif line:
            self._say(line)
