"""The harmony format of gpt-oss: its parser, its grammars, and a real router with a scripted worker."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace
from transformers import AutoTokenizer

from api_model import END, NOW, VOCAB, WEATHER
from fake_worker import CAPACITY, Call, FakeWorker, run_router, tokens_of
from tandem.api.errors import ApiError
from tandem.api.grammar.output import Calls, output_grammar
from tandem.api.parsers import harmony
from tandem.api.parsers.message import MessageParser, Syntax
from tandem.api.parsers.pieces import joined
from tandem.api.parsers.reasoning import HARMONY
from tandem.api.schema.base import validate
from tandem.api.schema.chat import ChatRequest, Function
from tandem.api.schema.generation import Generation
from tandem.api.template import Template
from tandem.api.tokenizer import Tokenizer
from tandem.config.router import RouterSettings
from test_api_answers import CHAT, HI, answer
from tiny_models import save_tokenizer

# As gpt-oss's own does, it shows only a message's first call, and names a result after the last call.
TEMPLATE = (
    "{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}{% set last = namespace() %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set last.call = m.tool_calls[0].function %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to={{ last.call.name }}<|message|>{{ last.call.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ last.call.name if m.role == 'tool' else m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm, <b>.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
FINAL = "<|channel|>final<|message|>"
ROME = '{"city": "Rome"}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ROME}"
CALLED = [("call", "weather"), ("arguments", ROME)]
THINKS = ("reasoning", "Hm, <b>.")
WITH_TOOLS = Syntax(HARMONY, harmony.CALLS, frozenset({"weather", "now"}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("harmony"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(harmony.MARKERS), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


@pytest.mark.parametrize(
    ("syntax", "text", "pieces"),
    [
        (WITH_TOOLS, f"{THOUGHT}{FINAL} Yes <|x|>\n", [THINKS, ("content", " Yes <|x|>\n")]),
        (WITH_TOOLS, THOUGHT + PREAMBLE + CALL + "<|call|>", [THINKS, ("content", "One moment."), *CALLED]),
        (
            WITH_TOOLS,
            f"{THOUGHT} to=functions.weather<|channel|>commentary json<|message|>{ROME}",
            [THINKS, *CALLED],
        ),
        (WITH_TOOLS, f" to=functions.weather<|channel|>analysis code<|message|> {ROME}\n", CALLED),
        (WITH_TOOLS, f"{PREAMBLE}{FINAL}Done.<|return|>", [("content", "One moment.\nDone.")]),
        (WITH_TOOLS, f"{THOUGHT}<|channel|>analysis to=python<|message|>1", [("reasoning", "Hm, <b>.\n1")]),
        (WITH_TOOLS, f"{THOUGHT}<|channel|>commentary to=functions.wea", [THINKS]),
        (WITH_TOOLS, CALL[:-4], [CALLED[0], ("arguments", ROME[:-4])]),
        (WITH_TOOLS, " today, no header", [("content", " today, no header")]),
        (Syntax(HARMONY), CALL, [("reasoning", ROME)]),
        (Syntax(HARMONY._replace(open=True)), " to=be<|return|>", [("content", " to=be")]),
    ],
)
def test_messages_are_read_alike_however_they_are_cut(syntax, text, pieces):
    for size in (1, 2, 7, len(text)):
        parser = MessageParser(syntax)
        found = [piece for at in range(0, len(text), size) for piece in parser.push(text[at : at + size])]
        assert joined(found + parser.push("", last=True)) == pieces


def test_grammars_leave_reasoning_free_and_bind_the_answer_or_the_call(folder):
    tokenizer = Tokenizer(folder)
    vocabulary = LLTokenizer((folder / "tokenizer.json").read_text(), eos_token=END)
    functions = [validate(Function, tool["function"] | {"strict": True}) for tool in (WEATHER, NOW)]

    def allowed(calls, texts, marks=HARMONY, **fields):
        made = output_grammar(validate(Generation, fields), tokenizer, Syntax(marks, harmony.CALLS), calls)

        def allows(text):
            state, tokens = LLMatcher(vocabulary, made.text, log_level=0), tokenizer.encode(text, False, 999)
            assert not state.is_error(), state.get_error()
            return all(
                state.compute_logit_bias()[token] and state.consume_token(token) for token in [*tokens, END]
            )

        return [text for text in texts if allows(text)]

    numbers, prose = [f"{FINAL}12", f"{THOUGHT}{THOUGHT}{FINAL}12"], [f"{THOUGHT}{FINAL}No."]
    calls, announced = [CALL, THOUGHT + CALL], [THOUGHT + PREAMBLE + CALL]
    texts = [
        *numbers,
        *prose,
        *calls,
        *announced,
        "12",
        THOUGHT,
        CALL.replace("city", "town"),
        CALL + NEXT + CALL,
    ]
    assert allowed(None, texts, regex=r"\d+") == numbers
    assert allowed(Calls(functions, required=True), texts) == calls + announced
    assert allowed(Calls(functions, required=False), texts) == numbers + prose + calls + announced
    assert allowed(Calls(functions, required=False), texts, regex=r"\d+") == numbers + calls
    assert allowed(None, texts, HARMONY._replace(open=True), regex=r"\d+") == ["12"]
    with pytest.raises(ApiError, match="cannot call a tool"):
        allowed(Calls(functions, required=True), texts, HARMONY._replace(open=True))


def test_a_default_among_choices_need_not_be_text(folder):
    # gpt-oss's template joins such a default to a string, and writes any other as JSON.
    source = (
        "<|channel|>{{ messages[0].content }}{% for t in tools or [] %}"
        "{% for p in ((t.function.parameters or {}).properties or {}).values() if p.default is defined %}"
        "{{ ' ' + (p.default if p.enum or p.oneOf else p.default | tojson) }}{% endfor %}{% endfor %}"
    )
    properties = {
        "days": {"enum": [1, 7], "default": 7},
        "unit": {"enum": ["C", None], "default": None},
        "rain": {"oneOf": [{"type": "boolean"}, {"type": "number"}], "default": False},
        "city": {"enum": ["Rome"], "default": "Rome"},
        "hour": {"type": "integer", "default": 12},
        "any": True,
    }
    tools = [{"function": {"name": "weather", "parameters": {"properties": properties}}}]
    request = validate(ChatRequest, {"messages": HI, "tools": tools})
    template = Template(Tokenizer(folder), RouterSettings(chat_template=source))

    assert template.render(request.messages, request) == "<|channel|>hi 7 null false Rome 12"
    assert request.tools[0].function.parameters["properties"]["days"]["default"] == 7


def test_a_router_shows_every_earlier_call_and_returns_the_next(folder):
    tokenizer, worker = AutoTokenizer.from_pretrained(folder), FakeWorker("w")
    worker.capacity = replace(CAPACITY, vocab_size=VOCAB)
    earlier = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("now", "weather")]
    messages = [
        *HI,
        {"role": "assistant", "reasoning_content": "Both.", "tool_calls": earlier},
        {"role": "tool", "tool_call_id": "weather", "content": "sun"},
        {"role": "tool", "tool_call_id": "now", "content": "noon"},
    ]
    with run_router(folder, [worker]) as router:
        router.sees(w="ready")
        call = Call(router, CHAT, messages=messages, tools=[WEATHER, NOW], max_tokens=200)
        submit = answer(worker, tokenizer.encode(THOUGHT + CALL + "<|call|>"), end="stop")
        [choice] = call.json()["choices"]

    assert tokenizer.convert_tokens_to_ids("<|call|>") in submit.stop_tokens
    assert tokenizer.decode(tokens_of(submit)).partition("hi<|end|>")[2] == (
        "<|start|>assistant<|channel|>analysis<|message|>Both.<|end|>"
        "<|start|>assistant to=weather<|message|>{}<|call|><|start|>weather<|message|>sun<|end|>"
        "<|start|>assistant to=now<|message|>{}<|call|><|start|>now<|message|>noon<|end|><|start|>assistant"
    )
    [called] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("tool_calls", THINKS[1])
    assert (called["function"]["name"], json.loads(called["function"]["arguments"])) == (
        "weather",
        {"city": "Rome"},
    )
