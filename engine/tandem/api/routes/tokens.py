"""POST /tokenize and /detokenize, which need no worker."""

from typing import Any

from msgspec.json import encode
from starlette.responses import Response

from tandem.api.errors import ApiError, unsupported
from tandem.api.routes.call import Call, Served
from tandem.api.schema.chat import links_of
from tandem.api.schema.inputs import DetokenizeRequest, TokenizeRequest

MAX_TOKENS = 1 << 18  # or the context, if that is longer


async def tokenize(call: Call) -> Response:
    request, limits = await call.parse(TokenizeRequest), call.served.dispatcher.fleet.limits
    answer = await call.work(
        _tokenize, call.served, request, max(MAX_TOKENS, limits.max_model_len if limits else 0)
    )
    return _json(answer | {"max_model_len": limits and limits.max_model_len})


def _tokenize(served: Served, request: TokenizeRequest, most: int) -> dict[str, Any]:
    if (request.prompt is None) == (request.messages is None):
        raise ApiError("give either `prompt` or `messages`", "prompt")
    if links_of(request.messages or []):
        raise unsupported("this route takes no images or videos: a chat's `usage` counts them", "messages")
    prompt = served.template.render(request.messages, request) if request.messages else request.prompt
    special = not request.messages if request.add_special_tokens is None else request.add_special_tokens
    if request.messages and request.add_special_tokens is None and (placer := served.template.placer):
        special = placer.lacks_start(str(prompt))
    answers: list[dict[str, Any]] = []
    room = most
    for text in [prompt] if isinstance(prompt, str) else prompt or []:
        tokens = served.tokenizer.encode(text, special, room)
        if tokens is None or (room := room - len(tokens)) < 0:
            raise ApiError(f"the text is over the limit of {most:,} tokens", "prompt")
        names = served.tokenizer.auto.convert_ids_to_tokens(tokens) if request.return_token_strs else None
        answers.append({"count": len(tokens), "tokens": tokens, "token_strs": names})
    if isinstance(prompt, str):
        return answers[0]
    return {key: [answer[key] for answer in answers] for key in ("count", "tokens", "token_strs")}


async def detokenize(call: Call) -> Response:
    tokenizer, request = call.served.tokenizer, await call.parse(DetokenizeRequest)
    limits = call.served.dispatcher.fleet.limits
    size = max(tokenizer.size, limits.vocab_size if limits else 0)  # a model may draw an id that has no text
    if max(request.tokens, default=0) >= size:
        raise ApiError(f"token ids in `tokens` must be integers from 0 to {size - 1}", "tokens")
    text = await call.work(tokenizer.decode, request.tokens, request.skip_special_tokens)
    return _json({"prompt": text, "text": text})  # vLLM's name and SGLang's


def _json(answer: dict[str, Any]) -> Response:
    return Response(encode(answer), media_type="application/json")
