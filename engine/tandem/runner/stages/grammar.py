"""Structured output. llguidance computes each entry's mask while the step's forward pass runs.

A matcher is brought up to date from its request's own tokens just before each mask. That one rule covers the
usual step, the first token of a split request, and preemption. The masks after drafts come from a copy.

An ambiguous grammar can take a third of a second for one mask, with no warning. So a matcher in the batch
gives up early. That token is drawn again, and from then on the request's masks are made aside, while it sits
out the steps. After a batch that was slow for another reason, all its requests go aside, and the quick ones
soon come back. A grammar that is known to be slow, from compiling it or an earlier request, starts aside.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import zip_longest
from time import monotonic

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher

from tandem.protocol.options import MAX_GRAMMAR_BYTES, MAX_GRAMMAR_SECONDS, Options
from tandem.runner.stages.base import Entry, Pass, Stage, Wish
from tandem.runner.stages.grammar_compiler import Compiled, Compiler, gave_up, problem_of, timed_mask
from tandem.scheduler.request import Request
from tandem.scheduler.task import InvalidRequest

MOST_THREADS = 8
SLOW_BATCH_SECONDS, SECONDS_PER_MASK = 0.02, 0.0002  # a batch is slow past the first plus the second for each
SLOW_MASK_SECONDS = 0.005
# The quick masks in a row that bring a request back: after a slow batch, and after a slow mask of its own.
SUSPECT_MASKS, SLOW_MASKS = 3, 32


class Aside:
    """The threads for masks outside the batch. Requests that are only suspected never wait for slow ones."""

    def __init__(self) -> None:
        self.suspects, self.slow = ThreadPoolExecutor(4, "masks"), ThreadPoolExecutor(2, "slow-masks")


class Constrained(Wish):
    matcher: LLMatcher

    def __init__(self, request: Request, compiler: Compiler, grammar: str, aside: Aside) -> None:
        super().__init__(request)
        self.grammar = grammar
        self.masks_aside = 0  # still to make before it is back in the batch
        self._compiler, self._aside = compiler, aside
        self._mask: Future[tuple[bytes, float]] | None = None  # while it is set, the matcher is that thread's
        self.ask_for_matcher(thorough=False)

    def ask_for_matcher(self, thorough: bool) -> None:
        request, self.thorough = self.request, thorough
        self.consumed, self._deadline = len(request.tokens), monotonic() + MAX_GRAMMAR_SECONDS
        output = request.tokens[request.prompt_len :].tolist()
        self._coming: Future[Compiled] | None = self._compiler.matcher(self.grammar, output, thorough)

    def ready(self) -> bool:
        if self._coming and self._coming.done():
            (self.matcher, self.thorough), self._coming = self._coming.result(), None
            if self.thorough or self._compiler.stalls(self.grammar):
                self.masks_aside = SLOW_MASKS
        if not self._coming:
            return not self.masks_aside or self._mask_aside().done()
        if monotonic() > self._deadline:
            raise InvalidRequest(f"the grammar did not compile within {MAX_GRAMMAR_SECONDS:g} s")
        return False

    def may_draw(self) -> bool:
        if self._coming:
            return False
        if not self.masks_aside:
            return True
        last_is_known = len(self.request.tokens) > self.request.computed
        return last_is_known and self._mask_aside().done()

    @property
    def takes_drafts(self) -> bool:
        return not self.masks_aside

    def unseen(self) -> list[int]:
        """The tokens that the matcher must consume now: those of one step."""
        tokens = self.request.tokens[self.consumed :].tolist()
        self.consumed += len(tokens)
        return tokens

    def take_mask(self) -> bytes:
        """It was made before the step was scheduled."""
        (mask, seconds), self._mask = self._mask_aside().result(), None
        self._compiler.note_mask(self.grammar, seconds)
        is_slow = self.thorough or seconds > SLOW_MASK_SECONDS
        self.masks_aside = SLOW_MASKS if is_slow else self.masks_aside - 1
        return mask

    def _mask_aside(self) -> Future[tuple[bytes, float]]:
        if self._mask is None:
            threads = self._aside.slow if self.masks_aside > SUSPECT_MASKS else self._aside.suspects
            self._mask = threads.submit(timed_mask, self.matcher, self.unseen())
        return self._mask


class Grammars(Stage[Constrained]):
    """It comes last, so that nothing can bring back a token that it ruled out."""

    needs_tokens = True

    def __init__(
        self, compiler: Compiler, vocab_size: int, rows: int, pinned: bool, apply_masks: Callable[..., None]
    ) -> None:
        self._compiler, self._apply_masks, self._aside = compiler, apply_masks, Aside()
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
        return Constrained(request, self._compiler, options.grammar, self._aside)

    def shape(self, entries: list[tuple[Constrained, Entry]], step: Pass) -> None:
        count, batch, drafts = len(entries), [], {}
        for index, (wish, entry) in enumerate(entries):
            if entry.draft is not None:
                drafts[index] = entry.draft
            elif wish.masks_aside:
                self._masks.numpy()[index] = np.frombuffer(wish.take_mask(), np.int32, self._masks.shape[1])
            else:
                batch.append((wish, index))
        if batch:
            self._compute(batch, drafts, count, step)
        self._places.numpy()[:count] = [entry.place for _, entry in entries]
        self._apply_masks(step.logits, self._masks[:count], self._places[:count])

        for wish in dict.fromkeys(wish for wish, _ in entries):
            if wish.matcher.is_error():
                self._recover(wish, step)
            elif wish.masks_aside:
                wish.request.check_next()

    def _recover(self, wish: Constrained, step: Pass) -> None:
        if gave_up(wish.matcher) and not wish.thorough:
            wish.ask_for_matcher(thorough=True)
            step.redraw(wish.request)
        else:
            self._compiler.forget(wish.grammar)
            step.fail(wish.request, f"the grammar cannot go on: {problem_of(wish.matcher)}")

    def _compute(
        self, batch: list[tuple[Constrained, int]], drafts: dict[int, int], count: int, step: Pass
    ) -> None:
        """Each wish's mask goes to its index among the first `count`. Those after its drafts follow it."""
        started = monotonic()
        for tokens in zip_longest(*(wish.unseen() for wish, _ in batch)):
            pairs = zip(batch, tokens, strict=True)
            self._threads.consume_token_par(
                [(w.matcher, token) for (w, _), token in pairs if token is not None]
            )
        self._fill([(wish.matcher, index) for wish, index in batch], count)
        stuck = self._follow_drafts(batch, drafts, count) if drafts else []
        if monotonic() - started > SLOW_BATCH_SECONDS + SECONDS_PER_MASK * (len(batch) + len(drafts)):
            for wish, _ in batch:
                wish.masks_aside = SUSPECT_MASKS
        for wish in stuck:  # the text may never come to where the copy failed, so this ends nothing
            wish.masks_aside = SLOW_MASKS
            step.redraw(wish.request)

    def _follow_drafts(
        self, batch: list[tuple[Constrained, int]], drafts: dict[int, int], count: int
    ) -> list[Constrained]:
        """As far as the masks allow them, since nothing is drawn further. Returns whose copy failed."""
        masks, stuck = self._masks.numpy(), []

        def goes_on(index: int) -> bool:
            token = drafts.get(index + 1)
            return token is not None and bool(masks[index, token >> 5] >> (token & 31) & 1)

        going = [
            (wish, wish.matcher.deep_copy(), index + 1)
            for wish, index in batch
            if goes_on(index) and not wish.matcher.is_error()
        ]
        while going:
            self._threads.consume_token_par([(copy, drafts[index]) for _, copy, index in going])
            self._fill([(copy, index) for _, copy, index in going], count)
            stuck += [wish for wish, copy, _ in going if copy.is_error()]
            going = [
                (w, copy, index + 1) for w, copy, index in going if goes_on(index) and not copy.is_error()
            ]
        return stuck

    def _fill(self, matchers: list[tuple[LLMatcher, int]], count: int) -> None:
        self._threads.unsafe_compute_mask_ptr(matchers, self._masks.data_ptr(), self._masks[0].nbytes, count)
