"""SGLang's routes: POST /generate, /open_session and /close_session."""

from typing import Any

from starlette.responses import JSONResponse, Response

from tandem.api.errors import ApiError, unsupported
from tandem.api.grammar.output import output_grammar
from tandem.api.prepare import Preparer, Wishes
from tandem.api.routes.call import Call, Served
from tandem.api.schema.base import batch
from tandem.api.schema.native import CloseSession, GenerateRequest, OpenSession, SamplingParams
from tandem.api.shapes.base import new_id
from tandem.api.shapes.native import NativeShape

DEFAULT_TOKENS = 128  # SGLang's
MAX_HIDDEN_VALUES = 1 << 24  # in one answer: 4,096 positions of a model that is 4,096 wide


async def generate(call: Call) -> Response:
    served, request = call.served, await call.parse(GenerateRequest)
    if (request.text is None) == (request.input_ids is None):
        raise ApiError("give either `text` or `input_ids`", "text")
    param, given = ("text", request.text) if request.input_ids is None else ("input_ids", request.input_ids)
    prompts, preparer, session = batch(given, param), await call.preparer(), request.session_params
    context = served.sessions.context(session) if session else []
    inline = {"inline_bytes": 0} if context else {}
    await call.work(_prepare, served, request, param, prompts, context, preparer, **inline)
    await call.check_grammars(preparer)
    choices = preparer.choices
    ids = [request.rid] if isinstance(request.rid, str) else request.rid or [new_id("") for _ in choices]
    if len(ids) == 1 < len(choices):
        ids = [f"{ids[0]}_{choice.index}" for choice in choices]
    if len(ids) != len(choices):
        raise ApiError(f"`rid` must be one id, or one for each of the {len(choices)} answers", "rid")
    if session:
        if len(choices) > 1:
            raise unsupported("a session takes one prompt and one answer at a time", "session_params")
        served.sessions.add(session, ids[0], choices[0].stream)
    listed = prompts is given or len(choices) > 1
    return call.answer(NativeShape(served.tokenizer, request, choices, ids, listed), request.stream)


def _prepare(
    served: Served,
    request: GenerateRequest,
    param: str,
    prompts: list[Any],
    context: list[int],
    preparer: Preparer,
) -> None:
    given = request.sampling_params
    each = given if isinstance(given, list) else [given or SamplingParams()] * len(prompts)
    if len(each) != len(prompts):
        raise ApiError("a list in `sampling_params` needs one entry for each prompt", "sampling_params")
    outside = {"priority": request.priority, "cache_salt": request.cache_salt}
    earlier = None
    for prompt, params in zip(prompts, each, strict=True):
        if params is not earlier:
            if misplaced := params.OUTSIDE & params.model_fields_set:
                raise unsupported(
                    f"`{min(misplaced)}` is not supported in `sampling_params`", "sampling_params"
                )
            earlier, settings = params, params.model_copy(update=outside)
            grammar = output_grammar(params, served.tokenizer)
        ids = preparer.tokens(prompt, add_special_tokens=not context)
        ids = context + ids if ids and context else ids
        wishes = Wishes(param, DEFAULT_TOKENS, continues_text=True, scores_prompt=True, reports_tokens=True)
        wishes.rows, wishes.grammar = _rows(request, len(ids) if ids else None), grammar
        preparer.add(settings, ids, wishes)
    if request.return_hidden_states:
        positions = sum(choice.stream.prompt_len + choice.stream.max_tokens for choice in preparer.choices)
        if positions * served.hidden_size > MAX_HIDDEN_VALUES:
            message = (
                f"the hidden states would be over the limit of {MAX_HIDDEN_VALUES:,} numbers in one answer"
            )
            raise ApiError(message, "return_hidden_states")


def _rows(request: GenerateRequest, prompt_len: int | None) -> dict[str, int]:
    rows = {"hidden_from": 0} if request.return_hidden_states else {}
    if request.return_logprob and prompt_len:
        if request.logprob_start_len > prompt_len:
            raise ApiError(
                f"`logprob_start_len` is past the prompt's {prompt_len} tokens", "logprob_start_len"
            )
        # The token at the start is listed with no logprob.
        first = (
            prompt_len if request.logprob_start_len < 0 else min(request.logprob_start_len + 1, prompt_len)
        )
        rows |= {"logprobs": request.top_logprobs_num, "prompt_logprobs_from": first}
        if first < prompt_len:
            rows["prompt_logprobs"] = request.top_logprobs_num
    return rows


async def open_session(call: Call) -> Response:
    request = await call.parse(OpenSession)
    name = request.session_id or new_id("")
    call.served.sessions.open(name, request.timeout, request.streaming)
    return JSONResponse(name)


async def close_session(call: Call) -> Response:
    call.served.sessions.close((await call.parse(CloseSession)).session_id)
    return Response()
