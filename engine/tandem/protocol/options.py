"""What a request may ask of a worker beside drawing tokens, and the results that come back.

A result is a run of rows of one kind. Each row has an index, so one that is sent again after a recovery is
known for a repeat. Rows come no later than the frame of the token that was drawn after them.
"""

import struct
from typing import Literal, NamedTuple

from msgspec import Struct

from tandem.protocol.media import Sight

MAX_TOP_LOGPROBS = 128
MAX_LOGIT_BIAS = 100.0
MAX_GRAMMAR_BYTES = 4 << 20
MAX_GRAMMAR_SECONDS = 10.0
MAX_PROCESSORS = 8


class Processor(Struct, frozen=True, array_like=True):
    """A logit processor that the deployer has installed."""

    name: str
    arguments: str = "{}"  # a JSON object


class Options(Struct, frozen=True, omit_defaults=True):
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0  # no stop token is drawn before the output has this many
    processors: tuple[Processor, ...] = ()
    grammar: str | None = None  # in llguidance's format, for the whole output; after it, only an end token

    # Each is the number of likeliest tokens to list. Logprobs are the model's own: before bias, penalties,
    # grammar and temperature.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprobs_from: int = 1  # a position, at least 1: nothing predicts the first token

    hidden_from: int | None = None  # the final hidden state of each position from here on, but the last token
    pool: bool = False  # the embedding or the scores of a model that does not generate
    second_text_at: int | None = None  # in a pair of texts, where the token type changes to 1


# logprobs: indexed by output token. prompt_logprobs, hidden: by position. pooled: one row.
ResultKind = Literal["logprobs", "prompt_logprobs", "hidden", "pooled"]


class Result(Struct, array_like=True):
    id: int
    kind: ResultKind
    first: int  # the index of rows[0]
    rows: list[bytes]  # see `read_logprobs` and `read_floats`


class Logprobs(NamedTuple):
    logprob: float
    rank: int  # 1 for the likeliest
    top: list[tuple[int, float]]  # (token, logprob), likeliest first


def read_logprobs(row: bytes) -> Logprobs:
    """A row is the token's logprob and rank, the top ids, and their logprobs. All are finite."""
    count = len(row) // 8 - 1
    logprob, rank, *top = struct.unpack(f"<fi{count}i{count}f", row)
    return Logprobs(logprob, rank, list(zip(top[:count], top[count:], strict=True)))


def read_floats(row: bytes) -> list[float]:
    """A hidden or pooled row is little-endian float32."""
    return list(struct.unpack(f"<{len(row) // 4}f", row))


class Abilities(Struct, frozen=True, omit_defaults=True):
    """What a worker's model gives. One that does not generate takes only `pool`, with `max_tokens` 0."""

    task: Literal["generate", "embed", "classify"] = "generate"
    encoder: bool = False  # every token sees the whole prompt, so a prompt is computed in one step
    width: int = 0  # of a pooled row
    labels: tuple[str, ...] = ()  # a classifier's pooled row holds one logit for each
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # that makes scores of those logits
    processors: tuple[str, ...] = ()  # the names that a request may pick
    sight: Sight | None = None  # if it takes pictures
