"""A place for one router or worker: a name, a port and a command that stay while processes come and go."""

import abc
import functools
import time
from collections.abc import Callable, Mapping, Sequence

import msgspec

from tandem.config.errors import SetupError
from tandem.protocol.status import Status
from tandem_operator.local.child import Child
from tandem_operator.local.ports import get

FIRST_TRIES = 3  # a process that has never been ready after so many will not be
LONGEST_PAUSE = 30.0
STABLE_AFTER = 60.0  # seconds of being ready, after which earlier deaths are forgotten


def pause_after(deaths: int) -> float:
    """Seconds to wait before a restart. One death costs no time; a crash loop costs little work."""
    return 0.0 if deaths < 2 else min(2.0 ** min(deaths - 2, 10), LONGEST_PAUSE)


class Slot(abc.ABC):
    def __init__(
        self,
        name: str,
        address: tuple[str, int],
        command: Sequence[str],
        env: Mapping[str, str],
        say: Callable[[str, str], None],
    ) -> None:
        self.name = name
        self.child: Child | None = None
        self.doing = "starting"
        self.was_ready = False
        self._address, self._command, self._env = address, command, env
        self._say = functools.partial(say, name)
        self._ready_since: float | None = None
        self._deaths = 0
        self._not_before = 0.0

    @property
    def ready(self) -> bool:
        return self._ready_since is not None

    def start(self) -> None:
        """Start a process, unless the pause after the last one's death still lasts."""
        if time.monotonic() >= self._not_before:
            self.child = Child(self._next_command(), self._env, self._relay)
            self.doing = "starting"

    def clear(self) -> None:
        """Clear the process away. Raises SetupError if another would do no better."""
        assert self.child
        child, self.child = self.child, None
        child.close()
        now = time.monotonic()
        stable = self._ready_since is not None and now - self._ready_since > STABLE_AFTER
        self._deaths, self._ready_since = 1 if stable else self._deaths + 1, None
        # Once it has worked, even a SetupError may pass: a dead worker's GPU memory takes time to come back.
        if not self.was_ready and child.setup_error:
            raise SetupError(child.setup_error)
        if not self.was_ready and self._deaths >= FIRST_TRIES:
            raise SetupError(f"{self.name} failed to start {FIRST_TRIES} times, and last {child.ending}")
        pause = pause_after(self._deaths)
        self._not_before = now + pause
        self.doing = "waiting to restart"
        self._say(f"{child.ending}; restarting it" + (f" in {pause:g} s" if pause else ""))

    async def look(self) -> None:
        """Learn how far a starting process has come. One that is busy may not answer, which is no news."""
        if self.child and not self.ready:
            progress = await self._progress() or self.doing
            self.doing = progress if progress == "ready" else self.child.bar or progress
            if self.doing == "ready":
                self._ready_since, self.was_ready = time.monotonic(), True

    def _next_command(self) -> Sequence[str]:
        return self._command

    def _relay(self, line: str) -> None:
        # What a process notes while it starts is the progress that we show anyway.
        if self.ready or " INFO tandem." not in line:
            self._say(line)

    @abc.abstractmethod
    async def _progress(self) -> str | None:
        """`ready`, or what the process is doing instead."""


class RouterSlot(Slot):
    async def _progress(self) -> str | None:
        if await get(self._address, "/ready") is None:
            return None
        return "waiting for workers" if await get(self._address, "/health") is None else "ready"


class WorkerSlot(Slot):
    def _next_command(self) -> Sequence[str]:
        """An adapter's folder that has gone since must not keep the model down."""
        if self.was_ready and "--" in self._command:
            at = self._command.index("--")
            return [*self._command[:at], "--restarted", *self._command[at:]]
        return self._command

    async def _progress(self) -> str | None:
        try:
            status = msgspec.json.decode(await get(self._address, "/status") or b"", type=Status)
        except msgspec.DecodeError:
            return None
        return status.progress if status.state == "starting" else status.state
