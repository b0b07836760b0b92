"""Runs the steps of a model that turns a prompt into one vector: an embedding, or a logit for each label."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from tandem.layers.backends.base import Ints
from tandem.layers.bidirectional import plan_bidirectional
from tandem.models.base import Model
from tandem.models.bert import Bert
from tandem.models.pooled import Pooler
from tandem.models.vision.clip import Clip
from tandem.protocol.options import Options, Result
from tandem.protocol.status import Capacity
from tandem.runner.launched import Launched
from tandem.runner.planner import Planner
from tandem.runner.residence import Residence
from tandem.runner.runner import BaseRunner
from tandem.runner.stages.base import Report, Wish, download, rows_of, upload
from tandem.scheduler.request import Request
from tandem.scheduler.step import Step
from tandem.scheduler.task import InvalidRequest

# A step -> its hidden states [tokens, width], and the index of each entry's first token
Trunk = Callable[[Step], tuple[Tensor, Ints]]


class Pooling(Wish):
    second_text_at: int
    gathered: Tensor  # [width], of the chunks so far


class PoolingRunner(BaseRunner):
    def __init__(self, capacity: Capacity, residence: Residence, trunk: Trunk, pooler: Pooler) -> None:
        super().__init__(capacity, residence)
        self._trunk, self._pooler = trunk, pooler
        self._by_row: dict[int, Pooling] = {}

    def prepare(self, request: Request, options: Options) -> Pooling:
        if replace(options, second_text_at=None) != Options(pool=True):
            raise InvalidRequest("this model does not generate, so it takes no option but pooling")
        wish, second = Pooling(request), options.second_text_at
        wish.second_text_at = request.prompt_len if second is None else second
        if not 0 <= wish.second_text_at <= request.prompt_len:
            raise InvalidRequest("the second text starts outside the prompt")
        if self.capacity.abilities.encoder or self._pooler.mode != "lasttoken":
            wish.reusable = 0
        return wish

    def launch(self, step: Step) -> Launched:
        for admission in step.admissions:
            assert isinstance(admission.task, Pooling)
            self._by_row[admission.row] = admission.task
        hidden, firsts = self._trunk(step)
        pooler, complete = self._pooler, []
        for row, start, count, first in zip(
            step.rows, step.starts, step.counts, firsts.tolist(), strict=True
        ):
            wish = self._by_row[row]
            wish.gathered = pooler.gather(
                hidden[first : first + count], getattr(wish, "gathered", None), start
            )
            if start + count == wish.request.prompt_len:
                complete.append(self._by_row.pop(row))
        reports = []
        if complete:
            lengths = upload([wish.request.prompt_len for wish in complete], hidden.device, np.float32)
            vectors = pooler.finish(torch.stack([wish.gathered for wish in complete]), lengths)
            reports.append(partial(_reports, complete, download(vectors.nan_to_num_())))
        ended = self.stream.record_event() if self.stream is not None else None
        return Launched(torch.zeros(len(step.rows), dtype=torch.int32), ended, reports)


def _reports(wishes: list[Pooling], vectors: Tensor) -> list[Report]:
    pairs = zip(wishes, rows_of(vectors), strict=True)
    return [(wish.request, Result(wish.request.id, "pooled", 0, [row])) for wish, row in pairs]


def decoder_trunk(model: Model, planner: Planner, step: Step) -> tuple[Tensor, Ints]:
    attend, padded, firsts = planner.begin(step)
    return model.hidden(*planner.forward.whole_body(attend, padded)), firsts


def clip_trunk(model: Clip, step: Step) -> tuple[Tensor, Ints]:
    """Each entry is a whole text or one picture, admitted in this step, and gets one row."""
    inputs = [a.media[0].pixels if a.media else np.frombuffer(a.tokens, "<i4") for a in step.admissions]
    return model.encode(inputs), np.arange(len(inputs), dtype=np.int32)


def encoder_trunk(model: Bert, device: torch.device, step: Step) -> tuple[Tensor, Ints]:
    """Each entry is a whole prompt, admitted in this step."""
    counts = np.array(step.counts, np.int32)
    firsts = np.cumsum(counts, dtype=np.int32) - counts
    tokens = np.frombuffer(b"".join(admission.tokens for admission in step.admissions), "<i4")
    positions = np.arange(len(tokens)) - np.repeat(firsts, counts)
    seconds = [a.task.second_text_at for a in step.admissions if isinstance(a.task, Pooling)]
    inputs = upload([tokens, positions, positions >= np.repeat(seconds, counts)], device)
    attend = plan_bidirectional(firsts, counts, partial(upload, device=device))
    return model.encode(inputs[0], inputs[1], inputs[2], attend), firsts
