"""POST /v1/chat/completions and /v1/responses, which is a chat in other words."""

from functools import partial

from starlette.responses import Response

from tandem.api.errors import ApiError, unsupported
from tandem.api.grammar.output import Calls, output_grammar
from tandem.api.guards.body import decode
from tandem.api.media.pool import Processed
from tandem.api.parsers.message import Syntax
from tandem.api.parsers.reasoning import reasoning_after
from tandem.api.prepare import Preparer, Wishes
from tandem.api.routes.call import Call, Served
from tandem.api.schema.chat import ChatRequest, NamedTool, links_of
from tandem.api.schema.responses import read_responses
from tandem.api.shapes.chat import ChatShape
from tandem.api.shapes.responses import ResponsesShape


async def chat(call: Call) -> Response:
    served, request = call.served, await call.parse(ChatRequest)
    preparer = await _prepared(call, request)
    return call.answer(ChatShape(call.model, served.tokenizer, request, preparer.choices), request.stream)


async def responses(call: Call) -> Response:
    served = call.served
    request, as_chat = await call.work(lambda: read_responses(decode(call.body)))
    await call.choose(request.model)
    [choice] = (await _prepared(call, as_chat, responses=True)).choices
    return call.answer(ResponsesShape(call.model, served.tokenizer, request, as_chat, choice), request.stream)


async def _prepared(call: Call, request: ChatRequest, responses: bool = False) -> Preparer:
    """For `responses`, the choices give pieces even where there is nothing to parse."""
    preparer = await call.preparer()
    links = links_of(request.messages)
    loaded = await call.media(links, preparer.limits, request.cache_salt) if links else []
    await call.work(_prepare, call.served, request, preparer, responses, loaded)
    await call.check_grammars(preparer)
    return preparer


def _prepare(
    served: Served, request: ChatRequest, preparer: Preparer, responses: bool, loaded: list[Processed]
) -> None:
    template, calls = served.template, _calls(request)
    if request.top_logprobs and not request.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs: true`", "top_logprobs")
    text = template.render(request.messages, request)
    continued = request.messages[-1].content if request.continue_final_message else None
    reasoning = reasoning_after(template.reasoning, text, continued)
    wishes = Wishes("messages", continues_text=bool(continued), reports_tokens=request.logprobs)
    if responses:
        wishes.param, wishes.limit_param = "input", "max_output_tokens"
    if calls:
        names = frozenset(function.name for function in calls.functions)
        parallel = request.parallel_tool_calls and not isinstance(request.tool_choice, NamedTool)
        wishes.syntax = Syntax(reasoning, template.tool_format, names, parallel)
    elif reasoning or responses:
        wishes.syntax = Syntax(reasoning)
    if calls and not (calls.required or template.reads_free_calls):
        message = "this model's tool format is unknown: set --tool-parser, or `tool_choice` to required"
        raise unsupported(message, "tools")
    wishes.grammar = output_grammar(request, served.tokenizer, wishes.syntax, calls)
    if request.logprobs:
        wishes.rows = {"logprobs": request.top_logprobs}
    special, placer, sight = request.add_special_tokens, template.placer, preparer.limits.abilities.sight
    if placer and "add_special_tokens" not in request.model_fields_set:
        special = placer.lacks_start(text)
    if loaded and placer and sight:
        encode = partial(preparer.tokens, add_special_tokens=special)
        ids, wishes.media = placer.place(text, links_of(request.messages), loaded, sight, encode)
    else:
        ids = preparer.tokens(text, special)
    preparer.add(request, ids, wishes)


def _calls(request: ChatRequest) -> Calls | None:
    functions, choice = [tool.function for tool in request.tools or ()], request.tool_choice
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError("`tool_choice` asks for a tool that is not in `tools`", "tool_choice")
    return Calls(functions, required=choice != "auto") if functions and choice != "none" else None
