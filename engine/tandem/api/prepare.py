"""From a valid request body to a stream. Whatever passes here, a worker can run."""

import random
import struct
from typing import Any

import numpy as np

from tandem.api.errors import ApiError, too_long
from tandem.api.schema import ChatRequest, CompletionRequest, Generation
from tandem.api.tokenizer import Tokenizer
from tandem.protocol.messages import Sampling
from tandem.router.fleet import Limits
from tandem.router.stream import Stream, pack

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions; a chat may fill the context
# Below this, dividing by the temperature overflows, and the draw is the greedy one anyway.
MIN_TEMPERATURE = 1e-5


def single_prompt(request: CompletionRequest) -> str | list[Any]:
    """The prompt's text or ids, which clients may wrap in a batch of one."""
    prompt = request.prompt
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ApiError(
                "a batch in `prompt` is not supported: send each alone", "prompt", code="unsupported"
            )
        prompt = prompt[0]
    if not isinstance(prompt, str | list):
        raise ApiError("`prompt` must be text or a list of token ids", "prompt")
    if not prompt:
        raise ApiError("`prompt` is empty", "prompt")
    return prompt


def tokenize(prompt: str | ChatRequest, tokenizer: Tokenizer, limits: Limits) -> list[int] | None:
    """The slow part, for any thread. None if the prompt is far too long."""
    if isinstance(prompt, str):
        return tokenizer.encode(prompt, True, limits.max_model_len)
    text = tokenizer.render([message.model_dump(exclude_none=True) for message in prompt.messages])
    return tokenizer.encode(text, False, limits.max_model_len)


def make_stream(
    request: Generation, ids: list[Any] | None, end_tokens: frozenset[int], limits: Limits, arrived: float
) -> Stream:
    chat = isinstance(request, ChatRequest)
    param = "messages" if chat else "prompt"
    context = f"this model's maximum context length is {limits.max_model_len} tokens"
    if ids is None or len(ids) >= limits.max_model_len:
        size = f"over {limits.max_model_len}" if ids is None else len(ids)
        raise too_long(f"{context}, and the prompt's {size} leave no room for an answer: shorten it", param)
    if not ids:
        raise ApiError(f"`{param}` gives no tokens", param)
    room = limits.max_model_len - len(ids)
    asked = request.max_completion_tokens or request.max_tokens
    if asked and asked > room:
        name = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        raise too_long(f"{context}, and the prompt has {len(ids)}: `{name}` can be {room}, not {asked}", name)
    if any(token >= limits.vocab_size for token in request.stop_token_ids):
        raise _bad_ids("stop_token_ids", limits)
    return Stream(
        prompt=_packed(ids, param, limits),
        max_tokens=asked or (room if chat else min(room, COMPLETION_TOKENS)),
        sampling=_sampling(request, limits),
        stop_tokens=frozenset(request.stop_token_ids).union(() if request.ignore_eos else end_tokens),
        token_at=arrived,
    )


def _bad_ids(param: str, limits: Limits) -> ApiError:
    return ApiError(f"token ids in `{param}` must be integers from 0 to {limits.vocab_size - 1}", param)


def _packed(ids: list[Any], param: str, limits: Limits) -> bytes:
    try:
        packed = pack(ids)
    except struct.error:
        raise _bad_ids(param, limits) from None
    unsigned = np.frombuffer(packed, "<u4")  # which makes a negative id a huge one
    if unsigned.max() >= limits.vocab_size:
        raise _bad_ids(param, limits)
    if unsigned.min() <= 1 and bool in map(type, ids):  # true and false pack as 1 and 0
        raise _bad_ids(param, limits)
    return packed


def _sampling(request: Generation, limits: Limits) -> Sampling:
    greedy = request.temperature < MIN_TEMPERATURE or request.top_p == 0
    return Sampling(
        seed=random.getrandbits(64) if request.seed is None else request.seed % 2**64,
        temperature=0.0 if greedy else request.temperature,
        top_k=request.top_k if 0 < request.top_k < limits.vocab_size and not greedy else 0,
        top_p=1.0 if greedy else request.top_p,
        min_p=0.0 if greedy else request.min_p,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
    )
