"""Turns a `Submit` into a request. Whatever passes here is safe to give to the device."""

from array import array

import numpy as np
from msgspec.structs import replace

from tandem.protocol.messages import Sampling, Submit
from tandem.protocol.status import Capacity
from tandem.scheduler.media import check_media
from tandem.scheduler.request import Client, Request
from tandem.scheduler.task import InvalidRequest

# Inclusive, and narrow enough that float32 logits stay finite.
SAMPLING_RANGES = {
    "seed": (0, 2**64 - 1),
    "choice": (0, 2**31 - 1),
    "temperature": (0, 1e6),
    "top_k": (0, 2**64),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "repetition_penalty": (1e-6, 1e6),
}
GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


def make_request(submit: Submit, client: Client, capacity: Capacity) -> Request:
    if len(submit.tokens) % 4:
        raise InvalidRequest(f"{len(submit.tokens)} bytes are not a whole number of int32 tokens")
    known = len(submit.tokens) // 4
    if not 1 <= submit.prompt_len <= known:
        raise InvalidRequest(
            f"prompt_len is {submit.prompt_len}, and must be from 1 to the {known} tokens sent"
        )
    generates = submit.max_tokens != 0 or known > submit.prompt_len or not submit.options
    if capacity.abilities.task != "generate" and (generates or not (submit.options and submit.options.pool)):
        raise InvalidRequest(f"this model does not generate: its task is to {capacity.abilities.task}")
    if not generates and known > capacity.max_model_len:
        raise InvalidRequest(f"{known} tokens are more than the context of {capacity.max_model_len}")
    if not generates and (submit.source or submit.lease is not None):
        raise InvalidRequest("a request for no token has neither a lease nor a source")
    if generates and known >= capacity.max_model_len:
        raise InvalidRequest(
            f"{known} tokens leave no room for output in a context of {capacity.max_model_len}"
        )
    if generates and submit.prompt_len + submit.max_tokens <= known:
        raise InvalidRequest(f"max_tokens is {submit.max_tokens}, which leaves nothing to generate")
    if np.frombuffer(submit.tokens, "<u4").max() >= capacity.vocab_size:  # unsigned: negative ids too
        raise InvalidRequest(f"a token id is outside the vocabulary of {capacity.vocab_size}")
    if submit.source and submit.lease is not None:
        raise InvalidRequest("a request has a lease or a source, not both")
    if submit.source and submit.peer:
        raise InvalidRequest("a request has a peer or a source, not both")
    if (other := submit.source or submit.peer) and not 0 < other.port < 65536:
        raise InvalidRequest(f"the other worker's port {other.port} is not from 1 to 65535")
    if submit.adapter and not capacity.adapter_slots:
        raise InvalidRequest("this worker has no slot for an adapter")
    if submit.media:
        check_media(submit.media, submit.prompt_len, capacity.abilities.sight)
    return Request(
        id=submit.id,
        client=client,
        tokens=array("i", submit.tokens),
        prompt_len=submit.prompt_len,
        max_len=min(submit.prompt_len + submit.max_tokens, capacity.max_model_len),
        sampling=_checked(submit.sampling, capacity.vocab_size),
        stop_tokens=submit.stop_tokens,
        priority=submit.priority,
        cache_salt=submit.cache_salt,
        media=submit.media,
        adapter=submit.adapter,
        peer=submit.peer,
    )


def _checked(sampling: Sampling, vocab_size: int) -> Sampling:
    for name, (low, high) in SAMPLING_RANGES.items():
        if not low <= (value := getattr(sampling, name)) <= high:  # true of NaN
            raise InvalidRequest(f"{name} is {value}, and must be from {low} to {high}")
    if 0 < sampling.temperature < GREEDY_BELOW:
        sampling = replace(sampling, temperature=0.0)
    if sampling.top_k >= vocab_size:
        sampling = replace(sampling, top_k=0)
    return sampling
