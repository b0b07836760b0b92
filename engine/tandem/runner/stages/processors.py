"""Logit processors: code that the deployer installs, and a request only names."""

import json
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points

from torch import Tensor

from tandem.config.errors import SetupError
from tandem.protocol.options import MAX_PROCESSORS, Options, Processor
from tandem.runner.stages.base import Entry, Pass, Stage, Wish
from tandem.scheduler.request import Request
from tandem.scheduler.task import InvalidRequest

GROUP = "tandem.logit_processors"

# (prompt, output so far, logits [vocabulary]) -> new logits, or None if it changed them in place
Process = Callable[[Sequence[int], Sequence[int], Tensor], Tensor | None]


class Processed(Wish):
    chain: list[tuple[str, Process]]
    takes_drafts = False  # one with a state of its own must see no token that is then rejected


class Processors(Stage[Processed]):
    needs_tokens = True

    def __init__(self) -> None:
        self._makers: dict[str, Callable[..., Process]] = {}
        for point in entry_points(group=GROUP):
            try:
                self._makers[point.name] = point.load()
            except Exception as error:  # it is anybody's code
                raise SetupError(f"the logit processor {point.name} does not load: {error!r}") from None
        self.names = tuple(sorted(self._makers))

    def prepare(self, request: Request, options: Options) -> Processed | None:
        if not options.processors:
            return None
        if len(options.processors) > MAX_PROCESSORS:
            raise InvalidRequest(f"a request may name at most {MAX_PROCESSORS} logit processors")
        wish = Processed(request)
        wish.chain = [(wanted.name, self._make(wanted)) for wanted in options.processors]
        return wish

    def _make(self, wanted: Processor) -> Process:
        if wanted.name not in self._makers:
            installed = ", ".join(self.names) or "none"
            raise InvalidRequest(f"there is no logit processor {wanted.name!r:.100}; installed: {installed}")
        try:
            return self._makers[wanted.name](**json.loads(wanted.arguments))
        except Exception as error:
            raise InvalidRequest(
                f"the logit processor {wanted.name} refused its arguments: {error!r:.300}"
            ) from None

    def shape(self, entries: list[tuple[Processed, Entry]], step: Pass) -> None:
        for wish, entry in entries:
            request, logits = wish.request, step.logits[entry.place]
            prompt, output = request.tokens[: request.prompt_len], request.tokens[request.prompt_len :]
            for name, process in wish.chain:
                try:
                    if (changed := process(prompt, output, logits)) is not None:
                        logits.copy_(changed)
                except Exception as error:
                    step.fail(request, f"the logit processor {name} failed: {error!r:.300}")
                    break
