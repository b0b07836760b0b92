"""Structured output. llguidance computes each entry's mask while the step's forward pass runs.

A matcher is brought up to date from its request's own tokens just before each mask. That one rule covers the
usual step, the first token of a split request, and preemption.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic

import torch
from llguidance import LLExecutor, LLMatcher

from tandem.protocol.options import MAX_GRAMMAR_BYTES, MAX_GRAMMAR_SECONDS, Options
from tandem.runner.stages.base import Entry, Pass, Stage, Wish
from tandem.runner.stages.grammar_compiler import Compiler, problem_of
from tandem.scheduler.request import Request
from tandem.scheduler.task import InvalidRequest

MOST_THREADS = 8


class Constrained(Wish):
    matcher: LLMatcher

    def __init__(self, request: Request, compiler: Compiler, grammar: str) -> None:
        super().__init__(request)
        self.grammar, self.consumed = grammar, len(request.tokens)
        self._deadline = monotonic() + MAX_GRAMMAR_SECONDS
        output = request.tokens[request.prompt_len :].tolist()
        self._coming: Future[LLMatcher] = compiler.matcher(grammar, output)

    def ready(self) -> bool:
        if self._coming.done():
            self.matcher = self._coming.result()
            return True
        if monotonic() > self._deadline:
            raise InvalidRequest(f"the grammar did not compile within {MAX_GRAMMAR_SECONDS:g} s")
        return False


class Grammars(Stage[Constrained]):
    """It comes last, so that nothing can bring back a token that it ruled out."""

    needs_tokens = True

    def __init__(
        self, compiler: Compiler, vocab_size: int, rows: int, pinned: bool, apply_masks: Callable[..., None]
    ) -> None:
        self._compiler, self._apply_masks = compiler, apply_masks
        self._threads = LLExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0))))
        # The device reads these from here. One set is enough: they are written only after every earlier step
        # has ended.
        self._masks = torch.empty(rows, -(-vocab_size // 32), dtype=torch.int32, pin_memory=pinned)
        self._places = torch.zeros(rows, dtype=torch.int32, pin_memory=pinned)

    def warm_up(self, logits: torch.Tensor) -> None:
        self._apply_masks(logits, self._masks[:1].fill_(-1), self._places[:1].zero_())

    def prepare(self, request: Request, options: Options) -> Constrained | None:
        if options.grammar is None:
            return None
        if len(options.grammar) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"the grammar is over the limit of {MAX_GRAMMAR_BYTES >> 20} MiB")
        return Constrained(request, self._compiler, options.grammar)

    def shape(self, entries: list[tuple[Constrained, Entry]], step: Pass) -> None:
        behind = []
        for wish, entry in entries:
            if wish.consumed < entry.end:  # by one token, since each was drawn under a mask or came resumed
                behind.append((wish.matcher, wish.request.tokens[wish.consumed]))
                wish.consumed += 1
        if behind:
            self._threads.consume_token_par(behind)

        count, masks = len(entries), self._masks
        matchers = [(wish.matcher, index) for index, (wish, _) in enumerate(entries)]
        self._threads.unsafe_compute_mask_ptr(matchers, masks.data_ptr(), masks[0].nbytes, count)
        self._places.numpy()[:count] = [entry.place for _, entry in entries]
        self._apply_masks(step.logits, masks[:count], self._places[:count])
        for wish, _ in entries:
            if wish.matcher.is_error():
                self._compiler.forget(wish.grammar)
                step.fail(wish.request, f"the grammar cannot go on: {problem_of(wish.matcher)}")
