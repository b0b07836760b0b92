"""Stages that change the logits of listed tokens: `logit_bias` and `min_tokens`."""

import numpy as np
from numpy.typing import NDArray

from tandem.protocol.options import MAX_LOGIT_BIAS, Options
from tandem.runner.stages.base import Entry, Pass, Stage, Wish, upload
from tandem.scheduler.request import Request
from tandem.scheduler.task import InvalidRequest

# Finite, in float16 too, so that a grammar which allows only an end token still gets one.
UNWANTED = -30_000.0


class Biased(Wish):
    ids: NDArray[np.int64]
    amounts: NDArray[np.float32]


class LogitBias(Stage[Biased]):
    def __init__(self, vocab_size: int) -> None:
        self._vocab = vocab_size

    def prepare(self, request: Request, options: Options) -> Biased | None:
        bias = options.logit_bias
        if not bias:
            return None
        if min(bias) < 0 or max(bias) >= self._vocab:
            raise InvalidRequest(f"a token id in logit_bias is outside the vocabulary of {self._vocab}")
        if not all(abs(amount) <= MAX_LOGIT_BIAS for amount in bias.values()):  # nor is NaN
            raise InvalidRequest(f"a logit_bias must be from {-MAX_LOGIT_BIAS:g} to {MAX_LOGIT_BIAS:g}")
        wish = Biased(request)
        wish.ids, wish.amounts = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        return wish

    def shape(self, entries: list[tuple[Biased, Entry]], step: Pass) -> None:
        # In 16 bits, adding 100 to some tokens would round away the differences between them.
        step.logits = logits = step.logits.float()
        places = np.concatenate([wish.ids + entry.place * self._vocab for wish, entry in entries])
        amounts = np.concatenate([wish.amounts for wish, _ in entries])
        logits.view(-1).index_add_(
            0, upload(places, logits.device), upload(amounts, logits.device, np.float32)
        )


class Held(Wish):
    ids: NDArray[np.int64]
    until: int  # the first position that may hold one of them


class MinTokens(Stage[Held]):
    def __init__(self, vocab_size: int) -> None:
        self._vocab = vocab_size

    def prepare(self, request: Request, options: Options) -> Held | None:
        if options.min_tokens < 0:
            raise InvalidRequest(f"min_tokens is {options.min_tokens}, and must be at least 0")
        if not options.min_tokens:
            return None
        wish = Held(request)
        wish.ids = np.array([token for token in request.stop_tokens if 0 <= token < self._vocab], np.int64)
        wish.until = request.prompt_len + options.min_tokens
        return wish

    def shape(self, entries: list[tuple[Held, Entry]], step: Pass) -> None:
        if places := [
            wish.ids + entry.place * self._vocab for wish, entry in entries if entry.end < wish.until
        ]:
            step.logits.view(-1).index_fill_(0, upload(np.concatenate(places), step.logits.device), UNWANTED)
