"""The grammars that the router writes, as llguidance reads them token by token."""

import asyncio
import functools
import json
import random
import threading

import pytest
from llguidance import LLMatcher, LLTokenizer

from api_model import END, NOW, WEATHER, ids, tool_model
from tandem.api.errors import ApiError
from tandem.api.grammar import checker
from tandem.api.grammar.checker import GrammarChecker
from tandem.api.grammar.output import Calls, output_grammar
from tandem.api.parsers.message import MessageParser, Syntax
from tandem.api.parsers.reasoning import MARKS
from tandem.api.parsers.tool_formats import CALL_SEPARATOR, FORMATS, tool_format
from tandem.api.schema.base import validate
from tandem.api.schema.chat import Function
from tandem.api.schema.generation import Generation
from tandem.api.tokenizer import Tokenizer

CITY = WEATHER["function"]["parameters"]
LAYOUTS = [*FORMATS.values(), tool_format("mistral", "[ARGS]"), tool_format("deepseek", CALL_SEPARATOR)]
TAGS = {
    "structures": [
        {"begin": "<f=a>", "schema": CITY, "end": "</f>"},
        {"begin": "<tool_call>b", "schema": {"type": "integer"}, "end": "</tool_call>"},
    ],
    "triggers": ["<f=", "<tool_call>"],
}


@functools.cache
def vocabularies():
    return Tokenizer(tool_model()), LLTokenizer((tool_model() / "tokenizer.json").read_text(), eos_token=END)


def grammar(syntax=None, calls=None, **fields):
    return output_grammar(validate(Generation, fields), vocabularies()[0], syntax, calls)


def matcher(made):
    found = LLMatcher(vocabularies()[1], made.text, log_level=0)
    assert not found.is_error(), found.get_error()
    return found


def allows(made, text):
    state = matcher(made)
    return all(
        state.compute_logit_bias()[token] and state.consume_token(token) for token in [*ids(text), END]
    )


def functions(strict=None):
    return [validate(Function, tool["function"] | {"strict": strict}) for tool in (WEATHER, NOW)]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


JSON_CITY = ['{"city":"Rome"}', '{\n  "city": "é"\n}'], ['{"city": 1}', "{}", 'A {"city": ""}']
FORMS = [
    (schema_format(CITY), *JSON_CITY),
    ({"guided_json": CITY}, *JSON_CITY),
    ({"json_schema": json.dumps(CITY)}, *JSON_CITY),
    ({"structured_outputs": {"json": CITY}}, *JSON_CITY),
    ({"response_format": {"type": "json_object"}}, ['{"a": [1]}'], ["[]", "{"]),
    ({"regex": r"\d+/(a|b)"}, ["12/a"], ["12/c", ""]),
    ({"guided_regex": "a\nb"}, ["a\nb"], ["ab"]),
    ({"guided_choice": ['"yes" | /./', "nö\n", "🦊"]}, ['"yes" | /./', "nö\n", "🦊"], ["yes", "x"]),
    ({"ebnf": 'root ::= "a" [0-9]+'}, ["a12"], ["a"]),
    ({"structured_outputs": {"grammar": 'start: "(" start? ")"'}}, ["(())"], ["(()"]),
    (
        {"response_format": {"type": "structural_tag", **TAGS}},
        ["free", 'a <f=a>{"city": "x"}</f> b <tool_call>b7</tool_call>.'],
        ["<f=z>", "<f=a>{}</f>", "<tool_call>c"],
    ),
]


@pytest.mark.parametrize(("fields", "good", "bad"), FORMS, ids=range(len(FORMS)))
def test_each_spelling_allows_its_format_and_nothing_else(fields, good, bad):
    made = grammar(**fields)
    assert [allows(made, text) for text in good + bad] == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize("marks", MARKS.values(), ids=["markers are tokens", "markers are text"])
def test_a_format_applies_after_the_reasoning(marks):
    made = grammar(Syntax(marks), regex="yes|no")
    assert allows(made, f"{marks.start}Free, \n🦊 text{marks.end}\n\nyes") and allows(made, "no")
    assert not allows(made, f"{marks.start}Hm{marks.end}maybe") and not allows(made, f"{marks.start}Hm")
    opened = grammar(Syntax(marks._replace(open=True)), regex="yes|no")
    assert allows(opened, f"Hm{marks.end}yes") and not allows(opened, "yes")


@pytest.mark.parametrize(
    "fields",
    [
        schema_format(CITY | {"x-guidance": {"whitespace_pattern": r"\s+"}}),
        {"response_format": {"type": "json_object"}},
    ],
)
@pytest.mark.parametrize("space", [" ", "\n", "\t", "\r", "\n "])
def test_white_space_is_bounded_everywhere_in_json(fields, space):
    made, parts = (
        grammar(Syntax(MARKS["think"]), **fields),
        ["<think></think>", "{", '"city"', ":", '"a"', "}"],
    )
    assert allows(made, "".join(parts))
    for at in range(len(parts) + 1):
        state = matcher(made)
        assert state.consume_tokens(ids("".join(parts[:at])))
        assert state.validate_tokens(ids(space * 50)) < 40


@pytest.mark.parametrize("form", LAYOUTS)
def test_whatever_a_required_call_becomes_its_parser_reads(form):
    syntax, chance = Syntax(None, form, frozenset({"weather", "now"})), random.Random(0)
    made, tokenizer, seen = grammar(syntax, Calls(functions(), required=True)), vocabularies()[0], set()
    assert allows(made, form.write([("weather", {"city": "Rome"}), ("now", {})]))
    for _ in range(12):
        state, tokens = matcher(made), []
        while (
            token := chance.choice([t for t, open in enumerate(state.compute_logit_bias()) if open])
        ) != END:
            assert state.consume_token(token)
            tokens.append(token)
        pieces = MessageParser(syntax).push(tokenizer.decode(tokens, False), last=True)
        assert pieces and [piece.kind for piece in pieces] == ["call", "arguments"] * (len(pieces) // 2)
        for name, arguments in zip(pieces[::2], pieces[1::2], strict=True):
            assert list(json.loads(arguments.text)) == {"weather": ["city"], "now": []}[name.text]
            seen.add(name.text)
    assert seen == {"weather", "now"}
    single = grammar(Syntax(None, form, parallel=False), Calls(functions(), required=True))
    assert allows(single, form.write([("now", {})])) and not allows(single, form.write([("now", {})] * 2))


@pytest.mark.parametrize("form", LAYOUTS)
def test_a_free_choice_of_tools_binds_only_strict_calls_and_a_format(form):
    syntax, good, bad = (
        Syntax(None, form),
        form.write([("weather", {"city": "Rome"})]),
        form.write([("weather", {})]),
    )
    assert grammar(syntax, Calls(functions(), required=False)) is None
    strict = grammar(syntax, Calls(functions(strict=True), required=False))
    assert [allows(strict, text) for text in (good, "No call.", bad)] == [True, True, False]
    either = grammar(syntax, Calls(functions(), required=False), regex="yes")
    assert [allows(either, text) for text in (good, "yes", "No call.")] == [True, True, False]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format({"$ref": "#/$defs/missing"}), "missing"),
        (schema_format({"description": "a" * 2**20}), "limit of 1,048,576 characters"),
        ({"json_schema": "[" * 200}, "128 levels"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"regex": "(a"}, "regex"),
        ({"ebnf": 'root ::= "a'}, "`ebnf`"),
        ({"regex": "a", "guided_choice": ["a"]}, "give one"),
        ({"structural_tag": TAGS | {"triggers": ["z"]}}, "no trigger"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, "type json_schema"),
        ({"response_format": {"type": "text", "triggers": ["<"]}}, "type structural_tag"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ApiError, match=cause):
        asyncio.run(GrammarChecker().check(grammar(**fields)))


def test_a_slow_grammar_is_refused_at_the_limit_while_it_still_compiles(monkeypatch):
    let_go = threading.Event()
    monkeypatch.setattr(checker, "_compile", lambda text: let_go.wait(120) and "")

    async def scenario():
        try:
            await GrammarChecker(seconds=0.05).check(grammar(regex="a"))
        finally:
            let_go.set()

    with pytest.raises(ApiError, match=r"over the limit of 0\.05 s"):
        asyncio.run(scenario())


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"regex": "<think>[a-z]"}, "<think>a"),
        ({"regex": r"<\|python_tag\|>"}, "<|python_tag|>"),
        ({"guided_choice": ["[TOOL_CALLS] or <tool_call>"]}, "[TOOL_CALLS] or <tool_call>"),
        ({"json_schema": {"const": "see </think> here"}}, '"see </think> here"'),
    ],
)
def test_fixed_text_may_spell_an_added_token(fields, text):
    state, written = matcher(grammar(**fields)), b""
    while not state.is_accepting():
        allowed = [token for token, bias in enumerate(state.compute_logit_bias()) if bias]
        rest = text.encode().removeprefix(written)
        token = next(t for t in allowed if rest.startswith(vocabularies()[1].decode_bytes([t])))
        assert state.consume_token(token), state.get_error()
        written += vocabularies()[1].decode_bytes([token])
    assert written.decode() == text
