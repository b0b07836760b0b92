"""What a request with options adds to the work of drawing its tokens, as far as scheduling must know it.

The runner makes a task when the request arrives. It lasts through preemption, so nothing is reported twice.
"""

from typing import Protocol


class InvalidRequest(ValueError):
    """No worker of this model would take the request."""


class Redraw:
    """A step's report that the token which it drew for a request is void. No later step holds the request."""


class Task(Protocol):
    @property
    def reusable(self) -> int:
        """How many leading tokens may come from a cache or a tier. Computing the others gives results."""

    @property
    def step_tokens(self) -> int:
        """The most tokens that a step may compute from this request's entry on, to bound their results."""

    @property
    def takes_drafts(self) -> bool:
        """Whether its next step may draw several tokens."""

    def may_draw(self) -> bool:
        """Whether its next token can be scheduled. Asked after each `Request.check_next`, until true."""

    def ready(self) -> bool:
        """Whether it can run yet: a grammar compiles on another thread. Raises `InvalidRequest` if never.

        It is asked again when a stream has lost its row.
        """
