"""Runs commands on the loop's thread, between steps. Each gets exactly one `Reply`.

A handler returns its result, or is a generator that does. That yields a condition and goes on once it is
true, with steps running meanwhile; or yields `STILL`, and goes on once no step is in flight, with none
launched meanwhile. A thread that makes a condition true should wake the loop by posting to it.
"""

import logging
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Final, Literal, TypeVar

import msgspec

from tandem.protocol.connection import Connection
from tandem.protocol.framing import encode
from tandem.protocol.messages import Command, Reply

if TYPE_CHECKING:
    from tandem.worker.loop import Loop

log = logging.getLogger(__name__)

T = TypeVar("T")
LONG_SECONDS = 1.0
STILL: Final = "still"
Wait = Callable[[], bool] | Literal["still"]
Result = dict[str, Any]
Steps = Generator[Wait, None, Result]
Table = Mapping[str, tuple[type[msgspec.Struct], Callable[["Loop", Any], Result | Steps]]]


class CommandError(Exception):
    """Why a command cannot be carried out, for whoever sent it."""


def wait_for(loop: "Loop", future: "Future[T]") -> Generator[Wait, None, T]:
    future.add_done_callback(lambda _: loop.post(lambda: None))
    yield future.done
    return future.result()


def on_thread(loop: "Loop", work: Callable[[], T]) -> Generator[Wait, None, T]:
    """`yield from` this for work that would hold up the steps."""
    thread = ThreadPoolExecutor(1, "command")
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return (yield from wait_for(loop, future))


@dataclass(slots=True, eq=False)
class _Running:
    connection: Connection
    command: Command
    steps: Steps
    wait: Wait = STILL


class CommandRunner:
    def __init__(self, loop: "Loop", table: Table) -> None:
        self._loop, self._table = loop, table
        self.running: list[_Running] = []
        self.holds_steps = False
        self.busy_until = 0.0  # when a command last held the loop's thread for long; infinite while one runs

    def start(self, connection: Connection, command: Command) -> None:
        try:
            if command.name not in self._table:
                raise msgspec.ValidationError(f"no such command: there are {', '.join(self._table)}")
            kind, handler = self._table[command.name]
            arguments = msgspec.convert(command.arguments, kind)
        except msgspec.ValidationError as error:
            return connection.send(encode(Reply(command.id, error=str(error), invalid=True)))

        def steps() -> Steps:
            result = handler(self._loop, arguments)
            return result if isinstance(result, dict) else (yield from result)

        self.running.append(running := _Running(connection, command, steps()))
        self._resume(running)

    def advance(self) -> bool:
        """Go on with the commands that can. True if any did."""
        moved = False
        for running in list(self.running):
            if not self._loop.engine.in_flight if running.wait == STILL else running.wait():
                self._resume(running)
                moved = True
        return moved

    def _resume(self, running: _Running) -> None:
        command, reply, started = running.command, None, monotonic()
        before, self.busy_until = self.busy_until, inf
        try:
            running.wait = next(running.steps)
        except StopIteration as stop:
            reply = Reply(command.id, stop.value)
        except CommandError as error:
            reply = Reply(command.id, error=str(error))
        except Exception as error:  # the streams must not pay for it
            log.exception("the command %s failed", command.name)
            reply = Reply(command.id, error=f"{type(error).__name__}: {error}")
        self.busy_until = monotonic() if monotonic() > started + LONG_SECONDS else before
        if reply:
            self.running.remove(running)
            self._loop.watchers.flush()
            running.connection.send(encode(reply))
        self.holds_steps = any(other.wait == STILL for other in self.running)
