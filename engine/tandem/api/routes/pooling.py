"""POST /v1/embeddings, /v1/rerank and /classify: one stream for each input, which ends in one row."""

from functools import partial
from typing import Any

from starlette.responses import Response

from tandem.api.answer.choice import Choice
from tandem.api.errors import ApiError, too_long, unsupported
from tandem.api.media.pool import Processed
from tandem.api.routes.call import Call
from tandem.api.schema.base import batch
from tandem.api.schema.chat import Templated, links_of
from tandem.api.schema.content import gap
from tandem.api.schema.inputs import ClassifyRequest, EmbeddingRequest, Inputs, Pooling, RerankRequest
from tandem.api.shapes import pooled
from tandem.api.token_ids import packed
from tandem.protocol.media import Media
from tandem.protocol.messages import Sampling
from tandem.protocol.options import Options
from tandem.router.fleet import Limits
from tandem.router.results import Results
from tandem.router.stream import Stream


async def embeddings(call: Call) -> Response:
    request, limits = await call.parse(EmbeddingRequest), await call.limits("embed")
    if request.dimensions and request.dimensions > limits.abilities.width:
        raise ApiError(f"`dimensions` can be at most the model's {limits.abilities.width}", "dimensions")
    if links := links_of(request.messages or []):
        contents = [message.content for message in request.messages or []]
        if limits.abilities.sight and (request.input is not None or contents != [gap("image")]):
            raise ApiError("this model embeds either text or one image with nothing beside it", "messages")
        [picture] = await call.media(links, limits, request.cache_salt)
        choices = _choices(call, request, [picture], False, "messages", limits)
    else:
        choices = await call.work(_of_inputs, call, request, request.input, limits)
    return call.answer(pooled.PooledShape(call.served.name, choices, partial(pooled.embeddings, request)))


async def classify(call: Call) -> Response:
    request, limits = await call.parse(ClassifyRequest), await call.limits("classify")
    if request.text is not None and request.input is not None:
        raise ApiError("give either `input` or `text`", "input")
    choices = await call.work(_of_inputs, call, request, request.text or request.input, limits)
    if request.text:
        return call.answer(pooled.LogitsShape(choices, listed=batch(request.text, "text") is request.text))
    fields = partial(pooled.classes, request, limits.abilities)
    return call.answer(pooled.PooledShape(call.served.name, choices, fields))


async def rerank(call: Call) -> Response:
    request, limits = await call.parse(RerankRequest), await call.limits("classify", "embed")
    abilities = limits.abilities
    if abilities.task == "classify" and abilities.width != 1:
        raise unsupported(
            f"this model gives {abilities.width} classes and no one score: use /classify", "model"
        )
    texts = [document if isinstance(document, str) else document.text for document in request.documents]
    inputs: list[Any] = (
        [request.query, *texts] if abilities.task == "embed" else [(request.query, t) for t in texts]
    )
    choices = await call.work(_choices, call, request, inputs, True, "documents", limits, inline_bytes=0)
    return call.answer(
        pooled.PooledShape(call.served.name, choices, partial(pooled.ranking, request, texts, abilities))
    )


def _of_inputs(call: Call, request: Inputs, given: Any, limits: Limits) -> list[Choice]:
    if (given is None) == (request.messages is None):
        raise ApiError("give either `input` or `messages`", "input")
    if links_of(request.messages or []):
        raise unsupported("this model takes only text: leave images and videos out", "messages")
    if request.messages and limits.abilities.sight:
        raise ApiError("this model takes text in `input`, and only an image in `messages`", "messages")
    if request.messages:
        given = call.served.template.render(request.messages, Templated(add_generation_prompt=False))
    special = not request.messages if request.add_special_tokens is None else request.add_special_tokens
    return _choices(call, request, batch(given, "input"), special, "input", limits)


def _choices(
    call: Call, request: Pooling, inputs: list[Any], special: bool, param: str, limits: Limits
) -> list[Choice]:
    """An input is text, token ids, a pair of texts, or a picture."""
    tokenizer, most, cut = call.served.tokenizer, limits.max_model_len, request.truncate_prompt_tokens
    if cut == 0 or (cut or 0) > most:
        raise ApiError(f"`truncate_prompt_tokens` must be from 1 to {most}, or -1", "truncate_prompt_tokens")
    cut = most if cut == -1 else cut
    choices = []
    for index, given in enumerate(inputs):
        media: tuple[Media, ...] = ()
        if isinstance(given, Processed):
            ids, second_at, media = [0], None, (Media(0, 1, given.pieces[0]),)
        elif isinstance(given, list):
            ids, second_at = given[:cut], None
        else:  # one token too many shows that an input is too long
            texts = given if isinstance(given, tuple) else (given,)
            ids, second_at = tokenizer.encode_cut(texts, special, cut or most + 1)
        if len(ids) > most:
            context = f"this model's maximum context length is {most} tokens, and entry {index} has more"
            raise too_long(f"{context}: shorten it, or set `truncate_prompt_tokens`", param)
        if not ids:
            raise ApiError(f"entry {index} of `{param}` gives no tokens", param)
        prompt = packed(ids, param, limits)
        if limits.abilities.sight and not media and tokenizer.end_tokens.isdisjoint(ids):
            raise ApiError(
                f"entry {index} of `{param}` lacks the end token, at which CLIP embeds a text", param
            )
        stream = Stream(
            prompt=prompt,
            max_tokens=0,
            sampling=Sampling(),
            stop_tokens=frozenset(),
            token_at=call.exchange.arrived,
            results=Results(Options(pool=True, second_text_at=second_at)),
            priority=request.priority,
            cache_salt=request.cache_salt,
            media=media,
        )
        choices.append(Choice(index, stream, tokenizer.detokenizer(), None))
    return choices
