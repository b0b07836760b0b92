"""Logprobs of drawn tokens and of the prompt. Only one slice of rows is ever expanded to the vocabulary."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tandem.models.base import Model
from tandem.protocol.options import MAX_TOP_LOGPROBS, Options, Result
from tandem.runner.stages.base import UNBOUNDED, Entry, Pass, Report, Stage, Wish, download, rows_of, upload
from tandem.scheduler.request import Request
from tandem.scheduler.task import InvalidRequest

SLICE_ROWS = 128
SLICE_BYTES_PER_LOGIT = 20  # what `score` holds at its peak
STEP_TOKENS = 2048  # the head makes each of them dearer, and other streams wait for the step
LEAST = -9999.0  # stands for a probability of 0, since JSON has no infinity


def score(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """[rows, vocabulary] and int64 [rows] -> int32 [rows, 2 + 2 * top], as `read_logprobs` takes them."""
    logprobs = logits.log_softmax(1, dtype=torch.float32).nan_to_num_(LEAST, neginf=LEAST)
    chosen = logprobs.gather(1, tokens[:, None])
    rank = (logprobs > chosen).sum(1, keepdim=True, dtype=torch.int32) + 1
    columns = [chosen.view(torch.int32), rank]
    if top:
        best = logprobs.topk(top)
        columns += [best.indices.int(), best.values.view(torch.int32)]
    return torch.cat(columns, 1)


class Scored(Wish):
    def __init__(self, request: Request, name: str, top: int, vocab_size: int) -> None:
        super().__init__(request)
        if not 0 <= top <= MAX_TOP_LOGPROBS:
            raise InvalidRequest(f"{name} is {top}, and must be from 0 to {MAX_TOP_LOGPROBS}")
        self.top = min(top, vocab_size)


class Logprobs(Stage[Scored]):
    """It comes first, so that it sees the model's own logits."""

    def __init__(self, vocab_size: int, row_tokens: Tensor) -> None:
        """row_tokens: [rows, context], where sampling leaves each token."""
        self._vocab, self._row_tokens = vocab_size, row_tokens

    def prepare(self, request: Request, options: Options) -> Scored | None:
        top = options.logprobs
        return None if top is None else Scored(request, "logprobs", top, self._vocab)

    def shape(self, entries: list[tuple[Scored, Entry]], step: Pass) -> None:
        context, top = self._row_tokens.shape[1], max(wish.top for wish, _ in entries)
        where = [(entry.place, entry.row * context + entry.end) for _, entry in entries]
        places, drawn_at = upload(where, step.logits.device).unbind(1)
        logits, reports, void, drawn = step.logits[places], step.reports, step.void, step.drawn

        def score_drawn() -> None:
            # After a rejected draft nothing was drawn, and the row holds anything.
            tokens = self._row_tokens.view(-1)[drawn_at].long().clamp_(0, self._vocab - 1)
            slices = zip(logits.split(SLICE_ROWS), tokens.split(SLICE_ROWS), strict=True)
            scores = download(torch.cat([score(*piece, top) for piece in slices]))
            reports.append(partial(_drawn_reports, entries, scores, top, void, drawn))

        step.afterwards.append(score_drawn)


def _drawn_reports(
    entries: list[tuple[Scored, Entry]], scores: Tensor, top: int, void: set[Request], drawn: Tensor
) -> Iterator[Report]:
    tokens = drawn.tolist()
    for (wish, entry), row in zip(entries, rows_of(scores), strict=True):
        request, size = wish.request, 4 * wish.top
        if request in void or tokens[entry.place] < 0:
            continue
        own = row[: 8 + size] + row[8 + 4 * top :][:size]
        yield request, Result(request.id, "logprobs", entry.end - request.prompt_len, [own])


class PromptScored(Scored):
    """`reusable` is the next position whose prediction is wanted, for as long as there is one."""

    def advance(self, position: int) -> None:
        more = position < self.request.prompt_len - 1
        self.reusable, self.step_tokens = (position, STEP_TOKENS) if more else (UNBOUNDED, UNBOUNDED)

    def wanted(self, entry: Entry) -> range:
        return range(max(entry.start, self.reusable), min(entry.end, self.request.prompt_len - 1))


class PromptLogprobs(Stage[PromptScored]):
    def __init__(self, model: Model, device: torch.device) -> None:
        self._model, self._device = model, device

    def prepare(self, request: Request, options: Options) -> PromptScored | None:
        if options.prompt_logprobs is None:
            return None
        if options.prompt_logprobs_from < 1:
            raise InvalidRequest("prompt logprobs start at position 1 or later")
        wish = PromptScored(request, "prompt_logprobs", options.prompt_logprobs, self._model.vocab_size)
        wish.advance(options.prompt_logprobs_from - 1)
        return wish

    def reads_within(self, wish: PromptScored, entry: Entry) -> bool:
        return wish.reusable < entry.end - 1

    def read(self, entries: list[tuple[PromptScored, Entry]], step: Pass) -> None:
        for wish, entry in entries:
            if not (wanted := wish.wanted(entry)):
                continue
            following = upload(wish.request.tokens[wanted.start + 1 : wanted.stop + 1], self._device)
            scores = []
            for first, tokens in zip(wanted[::SLICE_ROWS], following.split(SLICE_ROWS), strict=True):
                logits = self._model.head(*step.states(entry, first, first + len(tokens)))
                scores.append(score(logits, tokens, wish.top))
            step.reports.append(
                partial(_prompt_report, wish.request, wanted.start + 1, download(torch.cat(scores)))
            )
            wish.advance(wanted.stop)


def _prompt_report(request: Request, first: int, scores: Tensor) -> Iterator[Report]:
    yield request, Result(request.id, "prompt_logprobs", first, rows_of(scores))
