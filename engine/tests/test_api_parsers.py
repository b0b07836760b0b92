"""Reasoning and tool calls: what is found in a model's text, however that text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.api.parsers.message import MessageParser, Syntax
from tandem.api.parsers.pieces import joined
from tandem.api.parsers.reasoning import MARKS, reasoning_after, reasoning_marks
from tandem.api.parsers.tool_formats import CALL_SEPARATOR, CALLS_BEGIN, FORMATS, tool_format

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
THINK = MARKS["think"]
TOOLS = frozenset({"weather", "now"})
LAYOUTS = FORMATS | {
    "newer mistral": tool_format("mistral", "[ARGS]"),
    "deepseek 3.1": tool_format("deepseek", CALL_SEPARATOR),
}
PARIS = '{"city": "Paris"}'
BOTH = [("call", "weather"), ("arguments", PARIS), ("call", "now"), ("arguments", "{}")]


def parse(pieces, calls=None, reasoning=None, parallel=True):
    parser = MessageParser(Syntax(reasoning, LAYOUTS.get(calls), TOOLS, parallel))
    return joined([found for piece in pieces for found in parser.push(piece)] + parser.push("", last=True))


def cut(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


WRITTEN = [
    (
        "hermes",
        'Let me see.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n',
        [("content", "Let me see."), *BOTH],
    ),
    ("llama3", '{"name": "weather", "parameters": {"city": "Paris"}}; {"name": "now"}', BOTH),
    (
        "llama3",
        '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}\nOk',
        [*BOTH[2:], ("content", "Ok")],
    ),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {PARIS}, "id": "a"}}, {{"name": "now"}}]',
        BOTH,
    ),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{PARIS}[TOOL_CALLS]now[CALL_ID]abc123def[ARGS]{{}}", BOTH),
    (
        "deepseek",
        deepseek(
            f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>weather\n```json\n{PARIS}\n```"
            "<|tool_call_end|>\n<|tool_call_begin|>now<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
        ),
        BOTH,
    ),
    ("granite", f'<|tool_call|>[{{"arguments": {PARIS}, "name": "weather"}}, {{"name": "now"}}]', BOTH),
    ("granite", f'<tool_call>[{{"name": "weather", "arguments": {json.dumps(PARIS)}}}]', BOTH[:2]),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"ci', [BOTH[0], ("arguments", '{"ci')]),
    (
        "hermes",
        '<tool_call>{"name": "now", "arguments": {"a": 1</tool_call>',
        [BOTH[2], ("arguments", '{"a": 1')],
    ),
    *(
        (name, text, [("content", text)])
        for name, text in [
            ("hermes", " a <tool_call> is a tag, and <tool_ca"),
            ("hermes", '<tool_call>\n{"name": "wea'),
            ("llama3", ' {"name": "Ada", "born": 1815} '),
            ("llama3", '{"answer": {"name": "now"}}'),
            ("mistral", "[TOOL_CALLS] are [TOOL\n"),
        ]
    ),
]


@pytest.mark.parametrize(("name", "text", "expected"), WRITTEN, ids=range(len(WRITTEN)))
def test_calls_are_found_as_models_write_them(name, text, expected):
    assert parse([text], name) == parse(text, name) == expected


@pytest.mark.parametrize(
    ("marks", "text", "reasoning", "content"),
    [
        (THINK, "<think>\nHm,\n\nso.\n</think>\n\nYes. ", "Hm,\n\nso.", "Yes. "),
        (THINK._replace(open=True), "Hm</think>Yes </think>", "Hm", "Yes </think>"),
        (THINK, "<think>Hm </thi", "Hm </thi", ""),
        (THINK, " No <think>here</think>", "", " No <think>here</think>"),
        (THINK, "\n<thin", "", "\n<thin"),
        (MARKS["mistral"], "[THINK]Hm[/THINK]Yes", "Hm", "Yes"),
        (THINK, '<think><tool_call>{"name": "now"}</think>', '<tool_call>{"name": "now"}', ""),
    ],
)
@pytest.mark.parametrize("calls", [None, "hermes"])
def test_reasoning_is_kept_apart_from_content(marks, text, reasoning, content, calls):
    expected = [piece for piece in [("reasoning", reasoning), ("content", content)] if piece[1]]
    assert parse([text], calls, marks) == parse(text, calls, marks) == expected


MARKERS = sorted({m for form in LAYOUTS.values() for m in Syntax(THINK, form).markers()})
STRINGS = st.lists(st.sampled_from([*MARKERS, *'{}[]"\\`<, \né🦊']), max_size=5).map("".join)
VALUES = st.recursive(
    STRINGS | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(STRINGS, inner, max_size=2),
    max_leaves=4,
)
CALLS = st.lists(
    st.tuples(st.sampled_from(sorted(TOOLS)), st.dictionaries(STRINGS, VALUES, max_size=2)),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize("name", LAYOUTS)
@settings(seeded, max_examples=40)
@given(calls=CALLS, data=st.data())
def test_any_calls_come_back_whole_however_they_are_cut(name, calls, data):
    text = "<think>Hm</think>\n" + LAYOUTS[name].write(calls)
    thought, *pieces = parse(cut(text, data), name, THINK)
    assert thought == ("reasoning", "Hm")
    assert [(a.text, json.loads(b.text)) for a, b in zip(pieces[::2], pieces[1::2], strict=True)] == calls
    assert parse([text], name, THINK, parallel=False) == [thought, *pieces[:2]]


@pytest.mark.parametrize("name", FORMATS)
@settings(seeded, max_examples=150)
@given(data=st.data())
def test_damaged_text_never_fails_a_parser_nor_depends_on_its_cuts(name, data):
    text = data.draw(st.sampled_from([text for form, text, _ in WRITTEN if form == name]))
    noise = st.sampled_from([*MARKERS, *'{}[]":,;\\` \n<a', '"name"', '"\\ud800"', "null", ""])
    for at, removed, added in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 9), noise), max_size=4)
    ):
        text = text[:at] + added + text[at + removed :]
    marks = data.draw(st.sampled_from([None, THINK]))
    whole = parse([text], name, marks)
    assert whole == parse(text, name, marks) == parse(cut(text, data), name, marks)
    kinds = [piece.kind for piece in whole]
    assert all(kinds[at - 1 : at] == ["call"] for at, kind in enumerate(kinds) if kind == "arguments")
    if "call" not in kinds and not (marks and text.lstrip().startswith(marks.start)):
        assert "".join(piece.text for piece in whole) == text


def test_arguments_and_prose_are_passed_on_as_they_come():
    parser = MessageParser(Syntax(THINK, FORMATS["hermes"]))
    assert parser.push("<think>Hm") == [("reasoning", "Hm")]
    assert parser.push("</think>So <tool") == [("content", "So")]
    assert parser.push('_call>{"name": "weather", "arguments": {"ci') == [BOTH[0], ("arguments", '{"ci')]
    assert parser.push('ty": 1}}</tool_call><tool_call>{"name": "now"') == [("arguments", 'ty": 1}'), BOTH[2]]


def test_parsers_are_chosen_by_the_template_unless_they_are_named():
    for sign, name in [
        ("<tool_call>", "hermes"),
        ("<|python_tag|>", "llama3"),
        ("[TOOL_CALLS]", "mistral"),
        (CALLS_BEGIN, "deepseek"),
        ("<|tool_call|> <tool_call>", "granite"),
    ]:
        assert tool_format("auto", f"a {sign} b") == FORMATS[name]
        assert tool_format("llama3", sign) == FORMATS["llama3"]
    assert tool_format("auto", "plain") is tool_format("auto", "<tool_call><function=") is None
    assert reasoning_marks("auto", "split('</think>')") == reasoning_marks("think", "") == THINK
    assert reasoning_marks("auto", "plain") is reasoning_marks("none", "<think>") is None


def test_the_prompt_says_whether_reasoning_has_begun():
    assert reasoning_after(THINK, "<think> assistant\n", None) == THINK
    assert reasoning_after(THINK, "assistant<think>\n", None).open
    assert reasoning_after(THINK, "<think>\n\n</think>\n\n", None) is None
    assert reasoning_after(THINK, "", "<think>So far").open
    assert reasoning_after(THINK, "", "<think>a</think>b") is None
