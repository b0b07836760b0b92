"""The grammar of a whole output: any reasoning first, then the format that was asked for, or tool calls."""

from typing import Any, NamedTuple

from tandem.api.errors import ApiError
from tandem.api.grammar.lark import ANY_TEXT, Lark
from tandem.api.guards.body import decode_inner
from tandem.api.parsers import harmony
from tandem.api.parsers.message import Syntax
from tandem.api.parsers.tool_formats import ToolFormat
from tandem.api.schema.base import validate
from tandem.api.schema.chat import Function
from tandem.api.schema.generation import Generation
from tandem.api.schema.structured import StructuralTags
from tandem.api.tokenizer import Tokenizer

MAX_GRAMMAR_CHARS = 1 << 20
FORMAT_FIELDS = frozenset(
    {
        "response_format",
        "structured_outputs",
        "json_schema",
        "regex",
        "ebnf",
        "guided_choice",
        "structural_tag",
    }
)
# Under another type, these fields of `response_format` would be dropped without a word.
TYPE_OF_FIELD = {"json_schema": "json_schema", "structures": "structural_tag", "triggers": "structural_tag"}


class Grammar(NamedTuple):
    text: str
    param: str  # the field that asked for it
    markers: list[str]  # added tokens that it spells out, which the answer's text must show


class Format(NamedTuple):
    kind: str  # a field of StructuredOutputs
    value: Any
    param: str


class Calls(NamedTuple):
    """The tools that the output may call, or with `required` must."""

    functions: list[Function]
    required: bool


def output_grammar(
    request: Generation, tokenizer: Tokenizer, syntax: Syntax | None = None, calls: Calls | None = None
) -> Grammar | None:
    """None if the output is free."""
    form = _format_of(request) if FORMAT_FIELDS & request.model_fields_set else None
    if not (form or (calls and (calls.required or any(function.strict for function in calls.functions)))):
        return None
    lark = Lark(tokenizer.added_tokens, tokenizer.end_tokens)
    markers: list[str] = []
    marks = syntax.reasoning if syntax else None
    if marks and marks.channels:
        body = _in_channels(lark, form and _formatted(lark, form, markers), calls, marks.open)
    elif calls and syntax and syntax.calls:
        if calls.required or form:
            body = _calls(lark, syntax.calls, calls, syntax.parallel)
            body = body if calls.required or not form else f"({body} | {_formatted(lark, form, markers)})"
        else:
            body = _text_or_calls(lark, syntax.calls, calls, syntax.parallel)
    else:
        assert form
        body = _formatted(lark, form, markers)
    if marks and not marks.channels:
        thought = f"{lark.anything_through(marks.end)} /\\n{{1,2}}/?"
        body = f"{thought} {body}" if marks.open else f"({lark.marked(marks.start)} {thought})? {body}"
    text, param = lark.finish(body), form.param if form and not (calls and calls.required) else "tools"
    _check_size(text, param)
    return Grammar(text, param, markers)


def _check_size(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise ApiError(
            f"the grammar of `{param}` is over the limit of {MAX_GRAMMAR_CHARS:,} characters", param
        )


def _format_of(request: Generation) -> Format | None:
    given = [
        Format("json_schema", request.json_schema, "json_schema"),
        Format("regex", request.regex, "regex"),
        Format("grammar", request.ebnf, "ebnf"),
        Format("choice", request.guided_choice, "guided_choice"),
        Format("structural_tag", request.structural_tag, "structural_tag"),
    ]
    if outputs := request.structured_outputs:
        given += [Format(kind, value, "structured_outputs") for kind, value in outputs if value is not False]
    if form := request.response_format:
        for field, kind in TYPE_OF_FIELD.items():
            if getattr(form, field) and form.type != kind:
                raise ApiError(f"`response_format.{field}` needs the type {kind}", "response_format")
    if form and form.type != "text":
        if form.type == "json_schema" and not form.json_schema:
            raise ApiError("`response_format` of type json_schema needs a schema", "response_format")
        values = {
            "json_object": True,
            "json_schema": form.json_schema and form.json_schema.of,
            "structural_tag": {"structures": form.structures, "triggers": form.triggers},
        }
        given.append(Format(form.type, values[form.type], "response_format"))
    given = [one for one in given if one.value is not None]
    if len(given) > 1:
        first, second = given[0].param, given[1].param
        raise ApiError(f"`{first}` and `{second}` each ask for a format: give one", first)
    return given[0] if given else None


def _formatted(lark: Lark, form: Format, markers: list[str]) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    kind, value, param = form
    if isinstance(value, str):
        _check_size(value, param)
    match kind:
        case "json_object":
            return lark.json({"type": "object"})
        case "json_schema":
            return lark.json(_object(value, param))
        case "regex":
            return lark.lark(f"start: /{regex_to_lark(value, 'd')}/" if value else 'start: ""')
        case "choice":
            return lark.lark("start: CHOICE\nCHOICE: " + " | ".join(map(lark.text, value)))
        case "grammar":
            try:
                return lark.lark(any_to_lark(value))
            except Exception as error:  # its parser raises several kinds
                raise ApiError(f"`{param}` is no grammar in EBNF or Lark: {error!s:.300}", param) from None
    return _tagged(lark, validate(StructuralTags, _object(value, param), param), param, markers)


def _object(value: dict[str, Any] | str, param: str) -> dict[str, Any]:
    try:
        found = decode_inner(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ApiError(f"`{param}` is not valid JSON: {error}", param) from None
    if not isinstance(found, dict):
        raise ApiError(f"`{param}` must hold a JSON object", param)
    return found


def _tagged(lark: Lark, tags: StructuralTags, param: str, markers: list[str]) -> str:
    ways: dict[str, list[str]] = {}
    for structure in tags.structures:
        trigger = next((t for t in tags.triggers if t and structure.begin.startswith(t)), None)
        if trigger is None:
            raise ApiError(f"in `{param}`, no trigger starts {structure.begin[:100]!r}", param)
        found = lark.markers_in(trigger)
        trigger = found[0] if found and trigger.startswith(found[0]) else trigger
        rest = lark.marked(structure.begin.removeprefix(trigger))
        ways.setdefault(trigger, []).append(f"{rest} {lark.json(structure.of)} {lark.marked(structure.end)}")
        markers += lark.markers_in(structure.begin + structure.end)
    tagged = " | ".join(f"{lark.through(trigger)} ({' | '.join(rests)})" for trigger, rests in ways.items())
    return f"({tagged})* {lark.rule(ANY_TEXT)}"


def _calls(lark: Lark, form: ToolFormat, calls: Calls, parallel: bool, after_marker: str = "") -> str:
    """`after_marker` is the start of the layout, if that has been written already."""
    ways = []
    for function in calls.functions:
        schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        name = lark.text(function.name)
        ways.append(f"{name} {lark.marked(form.between)} {lark.json(schema, lenient=not function.strict)}")
    call = lark.rule(f"({' | '.join(ways)}) {lark.marked(form.after)}")
    first = lark.marked((form.opening + form.before).removeprefix(after_marker))
    more = f"({lark.marked(form.separator + form.before)} {call})*" if parallel else ""
    return f"{first} {call} {more} {lark.marked(form.closing)}"


def _in_channels(lark: Lark, formatted: str | None, calls: Calls | None, answering: bool) -> str:
    """Harmony's messages: any reasoning, then the answer or one call."""

    def aside(channel: str) -> str:
        header, following = f"{harmony.CHANNEL}{channel}{harmony.MESSAGE}", f"{harmony.START}assistant"
        return f"{lark.marked(header)} {lark.through(harmony.END)} {lark.marked(following)}"

    ways = []
    if not (calls and calls.required):
        kind = lark.marked(f" {harmony.CONSTRAIN}json")
        header = f"{lark.marked(harmony.CHANNEL + 'final')} ({kind})? {lark.marked(harmony.MESSAGE)}"
        ways.append(f"{'' if answering else header} {formatted or lark.rule(ANY_TEXT)}")
    if answering:
        if not ways:
            raise ApiError(
                "this model cannot call a tool from within a message that it continues", "tool_choice"
            )
        return ways[0]
    if calls:
        preamble = "" if formatted else f"({aside('commentary')})?"  # it is content, which a format rules out
        ways.append(f"{preamble} {_calls(lark, harmony.CALLS, calls, parallel=False)}")
    return f"({aside('analysis')})* ({' | '.join(ways)})"


def _text_or_calls(lark: Lark, form: ToolFormat, calls: Calls, parallel: bool) -> str:
    if form.bare:
        prose = lark.rule(r"/\s*[^{\s](?s:.*)/")
        return f"({lark.marked(form.markers[0])}? {_calls(lark, form, calls, parallel)} | {prose})"
    ways = [f"{lark.through(m)} {_calls(lark, form, calls, parallel, form.markers[0])}" for m in form.markers]
    return f"({' | '.join(ways)} | {lark.rule(ANY_TEXT)})"
