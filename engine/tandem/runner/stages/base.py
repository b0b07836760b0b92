"""The interface of a stage: one option's work on the entries of the requests that asked for it.

A stage never waits for the device. It starts copies to the host, and leaves a function in `Pass.reports` that
reads them once the step has ended.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tandem.protocol.options import Options, Result
from tandem.scheduler.request import Request
from tandem.scheduler.task import InvalidRequest, Redraw

UNBOUNDED = sys.maxsize
Report = tuple[Request, Result | Redraw | InvalidRequest]


class Wish:
    """A stage's state for one request. It is a `Task`: see there."""

    reusable = step_tokens = UNBOUNDED

    def __init__(self, request: Request) -> None:
        self.request = request

    @property
    def takes_drafts(self) -> bool:
        return True

    def ready(self) -> bool:
        return True

    def may_draw(self) -> bool:
        return True


W = TypeVar("W", bound=Wish)


class Entry(NamedTuple):
    """A request's part in one step. `Stage.shape` gets one more for each of its draft tokens, in order."""

    place: int  # among the step's entries, and so in its logits
    row: int
    start: int  # positions
    end: int  # also that of the token that it draws, if it draws one
    draft: int | None = None  # the draft token before `end`. If that is rejected, nothing is drawn here


@dataclass(slots=True)
class Pass:
    """One step, on its way through the stages."""

    # The body's result for some of an entry's positions, as copies that the model may change.
    states: Callable[[Entry, int, int], tuple[Tensor, ...]] = field(init=False)
    logits: Tensor = field(init=False)  # [draws, vocabulary]; a stage may change or replace it
    drawn: Tensor = field(init=False)  # [draws], for reports: -1 after a rejected draft
    afterwards: list[Callable[[], None]] = field(default_factory=list)  # launched right after the sampling
    reports: list[Callable[[], Iterable[Report]]] = field(default_factory=list)
    void: set[Request] = field(default_factory=set)  # what is drawn for these does not count

    def fail(self, request: Request, why: str) -> None:
        self.reports.append(lambda: [(request, InvalidRequest(why))])

    def redraw(self, request: Request) -> None:
        """Have its token drawn again, once its task is ready. Until then `may_draw` must be false."""
        self.void.add(request)
        request.check_next()
        self.reports.append(lambda: [(request, Redraw())])


class Stage(Generic[W]):
    needs_tokens = False  # `shape` waits until the host has every token before the one to draw

    def prepare(self, request: Request, options: Options) -> W | None:
        """None if the request does not ask for this stage. Raises `InvalidRequest`."""
        raise NotImplementedError

    def reads_within(self, wish: W, entry: Entry) -> bool:
        """Whether `read` will want the states of other positions than the entry's last."""
        return False

    def read(self, entries: list[tuple[W, Entry]], step: Pass) -> None:
        """Look at the body's result."""

    def shape(self, entries: list[tuple[W, Entry]], step: Pass) -> None:
        """Act on the logits of entries that are about to draw a token."""

    def warm_up(self, logits: Tensor) -> None:
        """Compile its kernels for such logits, which it may spoil. No other step is under way."""


def upload(values: Any, device: torch.device, dtype: Any = np.int64) -> Tensor:
    """Through pinned memory: a copy from pageable memory could wait for the step that is running."""
    tensor = torch.from_numpy(np.array(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Into pinned memory, which may be read once the step has ended."""
    return tensor.to("cpu", non_blocking=True)


def rows_of(downloaded: Tensor) -> list[bytes]:
    return [row.tobytes() for row in downloaded.numpy()]
