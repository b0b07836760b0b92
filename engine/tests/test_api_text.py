"""Tokenizing, templates, detokenizing and stop strings, against transformers and plain definitions."""

import functools
import hashlib
import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tandem.api.answer.choice import Choice
from tandem.api.defaults import sampling_defaults
from tandem.api.detokenizer import detokenizers, piece_bytes
from tandem.api.errors import ApiError
from tandem.api.offsets import Offsets, offsets_in
from tandem.api.parsers.tool_formats import CALLS_BEGIN, FORMATS
from tandem.api.prepare import Preparer, Wishes
from tandem.api.schema.base import validate
from tandem.api.schema.chat import ChatRequest
from tandem.api.shapes.chat import ChatShape
from tandem.api.stops import Stops
from tandem.api.template import Template
from tandem.api.tokenizer import Tokenizer
from tandem.config.errors import SetupError
from tandem.config.router import RouterSettings
from tandem.router.fleet import Limits
from tandem.weights.source import model_folder
from tiny_models import SMOL

seeded = settings(derandomize=True, deadline=None, max_examples=200)
TEXTS = st.text(st.sampled_from("ab ,.'\n\t\"\\%é世界🦊\u200d"), max_size=30)


def sentencepiece(byte_fallback=True):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", "ab", ",", "世", "▁▁"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] if byte_fallback else []
    merges = [("▁", "a"), ("▁", "b"), ("a", "b")]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    native = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback)
    )
    native.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    native.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    llama = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    native.decoder = decoders.Sequence(llama) if byte_fallback else decoders.Metaspace()
    native.add_special_tokens(["<unk>", "<s>", "</s>"])
    return native


def byte_level(wrapped=False):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "ä\xb8", "Ĭa", "ĠðŁ"]
    native = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    native.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    native.decoder = decoders.Sequence([decoders.ByteLevel()]) if wrapped else decoders.ByteLevel()
    native.add_special_tokens(["<|end|>"])
    native.add_tokens(["<think>", "two words 世"])
    return native


@functools.cache
def vocabulary(kind):
    native = {
        "byte level": byte_level,
        "byte level in a sequence": lambda: byte_level(wrapped=True),
        "sentencepiece": sentencepiece,
        "metaspace": lambda: sentencepiece(byte_fallback=False),
        "smol": lambda: AutoTokenizer.from_pretrained(SMOL).backend_tokenizer,
    }[kind]()
    return native, detokenizers(native)


KINDS = pytest.mark.parametrize(
    "kind", ["byte level", "byte level in a sequence", "sentencepiece", "metaspace", "smol"]
)


@KINDS
@seeded
@given(data=st.data())
def test_pieces_add_up_to_the_tokenizers_decoding_of_any_tokens(kind, data):
    native, make = vocabulary(kind)
    size = native.get_vocab_size()
    noise = st.lists(st.integers(0, 20) | st.integers(0, size) | st.integers(size - 8, size + 2), max_size=4)
    cut_text = st.builds(lambda text, n: native.encode(text).ids[:n], TEXTS, st.integers(0, 12))
    tokens = [token for run in data.draw(st.lists(noise | cut_text, max_size=5)) for token in run]
    detokenizer = make(())
    text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
    assert text == native.decode(tokens, skip_special_tokens=True)


@KINDS
@seeded
@given(text=TEXTS)
def test_a_whole_word_settles_all_text_and_no_piece_is_part_of_a_character(kind, text):
    native, make = vocabulary(kind)
    tokens = native.encode(text + "a").ids
    sent = "".join(map(make(()).push, tokens))
    assert sent == native.decode(tokens)
    assert "\ufffd" not in sent


def test_a_completion_keeps_the_space_that_joins_it_to_its_prompt():
    native, make = vocabulary("sentencepiece")
    assert make(native.encode("a🦊").ids).push(native.token_to_id("▁b")) == " b"
    assert make(native.encode("").ids).push(native.token_to_id("▁b")) == "b"


@settings(seeded, max_examples=500)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1))
def test_text_ends_before_the_first_stop_string_however_it_is_cut(pieces, strings):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if completed := [string for string in strings if whole[:end].endswith(string)]:
            expected = whole[: end - max(map(len, completed))]
            break
    stops, sent, seen = Stops(strings), "", ""
    for piece in pieces:
        sent += stops.push(piece)
        seen += piece
        if stops.found:
            break
        assert any(string.startswith(seen[len(sent) :]) for string in strings), "held for no reason"
    assert sent + stops.flush() == expected
    assert stops.found == (expected != whole)


def save(folder, template, **config):
    native = sentencepiece()
    native.enable_truncation(4)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=native, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return folder


def render(tokenizer, *messages, settings=None, **fields):
    request = validate(ChatRequest, {"messages": list(messages), **fields})
    return Template(tokenizer, RouterSettings(**settings or {})).render(request.messages, request)


def chat(tokenizer, *messages):
    return tokenizer.encode(render(tokenizer, *messages), False, 4096)


@pytest.mark.parametrize("model", ["smol", "adds a start token"])
def test_prompts_and_chats_are_tokenized_as_by_transformers(model, tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content | tojson }}{% endfor %}"
    folder = model_folder(SMOL, weights=False) if model == "smol" else save(tmp_path, template)
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in [
        "Hello, world",
        "  a\r\n b 12345 ",
        "世界 🦊 é",
        "<|im_end|></s>",
        "{{ 1 + 1 }}",
        "ab " * 900,
    ]:
        assert ours.encode(text, True, 4096) == theirs(text).input_ids
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert chat(ours, *messages) == expected
        assert expected[:2] != [1, 1]
        parts = {"role": "user", "content": [{"type": "text", "text": text}]}
        assert chat(ours, {"role": "developer", "content": "Be brief."}, parts) == expected


def test_only_a_text_that_cannot_fit_is_refused_by_its_start():
    tokenizer = Tokenizer(model_folder(SMOL, weights=False))
    assert tokenizer.encode("word " * 100_000, True, limit=1000) is None
    few_tokens = " internationally" * 900
    assert len(tokenizer.encode(few_tokens, True, limit=1000)) == 900


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_a_bad_request(tmp_path, template, complaint):
    with pytest.raises(ApiError, match=complaint) as error:
        render(Tokenizer(save(tmp_path, template)), {"role": "user", "content": "a"})
    assert error.value.status == 400


def test_a_custom_template_is_text_or_a_file_and_is_checked_at_the_start(tmp_path):
    tokenizer, template = (
        Tokenizer(save(tmp_path, None)),
        "{% for m in messages %}\n<{{ m.content }}>\n{% endfor %}",
    )
    (tmp_path / "mine.jinja").write_bytes(template.replace("\n", "\r\n").encode("utf-8-sig"))
    for given_as in (template, str(tmp_path / "mine.jinja")):
        assert (
            render(tokenizer, {"role": "user", "content": None}, settings={"chat_template": given_as})
            == "<>\n"
        )
    for broken, complaint in [
        ("\n{% for m in messages %}{{ m. }}", "line 2"),
        ("missing.jinja", "cannot read"),
    ]:
        with pytest.raises(SetupError, match=complaint):
            Template(tokenizer, RouterSettings(chat_template=broken))


def test_tools_and_calls_reach_the_prompt_whatever_the_template_reads(tmp_path):
    call = {"id": "a", "function": {"name": "now", "arguments": '{"zone": "UTC"}'}}
    asked = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    tools = [{"type": "function", "function": {"name": "now", "description": "The time"}}]
    plain = "{% for m in messages %}{{ m.role + ': ' + m.content }} {% endfor %}"
    text = render(Tokenizer(save(tmp_path, plain)), *asked, tools=tools)
    assert text.startswith("system: ") and json.dumps(tools[0]["function"]) in text
    assert 'assistant: <tool_call>\n{"name": "now", "arguments": {"zone": "UTC"}}\n</tool_call>' in text
    as_text = "{% for m in messages if m['content'] is none %}"
    as_text += "{{ '=' + m.tool_calls[0].function.arguments }}{% endfor %}"
    assert render(Tokenizer(save(tmp_path, as_text)), *asked) == '={"zone": "UTC"}'


# Each is as narrow as some published template is.
CALLS = "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.arguments.at }}){% endfor %}"
SAYS = "{{ m.role }}: {{ m.content }}|"
REFUSE = "{{ raise_exception('no') }}"
ROUND_TRIP = [
    {"role": "user", "content": "Q"},
    {
        "role": "assistant",
        "content": "So",
        "tool_calls": [{"id": at, "function": {"name": "f", "arguments": {"at": at}}} for at in "xy"],
    },
    {"role": "tool", "tool_call_id": "y", "content": "Y"},
    {"role": "tool", "tool_call_id": "x", "content": "X"},
]
INSTRUCTED = [
    {"role": role, "content": text}
    for role, text in [("system", "A"), ("user", "Q"), ("assistant", "R"), ("developer", "B"), ("user", "S")]
]
X, Y = (hashlib.sha256(at).hexdigest()[:9] for at in (b"x", b"y"))
NARROW = {
    "takes all": (CALLS + SAYS, ROUND_TRIP, "user: Q|(x x)(y y)assistant: So|tool: Y|tool: X|"),
    "takes any system message": (SAYS, INSTRUCTED, "system: A|user: Q|assistant: R|system: B|user: S|"),
    "skips later system messages": (
        "{% if loop.first or m.role != 'system' %}" + SAYS + "{% endif %}",
        INSTRUCTED,
        "system: A\n\nB|user: Q|assistant: R|user: S|",
    ),
    "refuses system messages": (
        "{% if m.role == 'system' %}" + REFUSE + "{% endif %}" + SAYS,
        INSTRUCTED,
        "user: A\n\nB\n\nQ|assistant: R|user: S|",
    ),
    "skips results": (
        "{% if m.role != 'tool' %}" + CALLS + SAYS + "{% endif %}",
        ROUND_TRIP,
        "user: Q|(x x)(y y)assistant: So|"
        "user: <tool_response>\nY\n</tool_response>\n\n<tool_response>\nX\n</tool_response>|",
    ),
    "refuses parallel calls": (
        "{% if m.tool_calls | length > 1 %}" + REFUSE + "{% endif %}" + CALLS + SAYS,
        ROUND_TRIP,
        "user: Q|(y y)assistant: So|tool: Y|(x x)assistant: |tool: X|",
    ),
    "wants ids of nine": (
        "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}" + REFUSE + "{% endif %}"
        f"{CALLS}{{{{ m.tool_call_id }}}}{{{{ m.content }}}}",
        ROUND_TRIP,
        f"Q({X} x)({Y} y)So{Y}Y{X}X",
    ),
    "skips calls beside text": (
        "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}",
        ROUND_TRIP,
        f"QSo{FORMATS['hermes'].write([('f', {'at': 'x'}), ('f', {'at': 'y'})])}YX",
    ),
}


@pytest.fixture(scope="module")
def bare_tokenizer(tmp_path_factory):
    return Tokenizer(save(tmp_path_factory.mktemp("bare"), None))


@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_template_loses_and_refuses_no_message(bare_tokenizer, name):
    each, messages, expected = NARROW[name]
    template = "{% for m in messages %}" + each + "{% endfor %}"
    assert render(bare_tokenizer, *messages, settings={"chat_template": template}) == expected


def test_a_tool_needs_only_a_name_whatever_the_template_wants(bare_tokenizer):
    def shown(expression):
        template = "{{ messages[0].content }}{% for t in tools or [] %}{{ " + expression + " }}{% endfor %}"
        tools = [{"function": {"name": "now"}}]
        return render(bare_tokenizer, ROUND_TRIP[0], tools=tools, settings={"chat_template": template})

    assert shown("t.function | tojson") == 'Q{"name": "now"}'
    assert shown("t.function.name + t.function.description ~ t.function.parameters.properties") == "Qnow{}"


def test_an_echo_has_a_messages_text_and_nothing_for_its_pictures(bare_tokenizer):
    parts = [{"type": "image_url", "image_url": "data:,"}, {"type": "text", "text": "It is"}]
    request = validate(ChatRequest, {"messages": [{"role": "assistant", "content": parts}], "echo": True})
    choice = Choice(0, None, bare_tokenizer.detokenizer(), None)
    opening = ChatShape("m", bare_tokenizer, request, [choice]).opening(choice)
    assert json.loads(opening.removeprefix(b"data: "))["choices"][0]["delta"]["content"] == "It is"


def test_a_typed_token_beyond_the_models_embedding_is_named():
    tokenizer = Tokenizer(model_folder(SMOL, weights=False))
    preparer = Preparer(tokenizer, {}, Limits(100, tokenizer.added_tokens["<|im_end|>"]), 0.0)
    request = validate(ChatRequest, {"messages": [{"role": "user", "content": "a"}]})
    with pytest.raises(ApiError, match=r"has <\|im_end\|>, a token that the model lacks"):
        preparer.add(request, tokenizer.encode("<|im_end|>", False, 100), Wishes("messages"))


def test_an_added_token_keeps_its_own_bytes_in_a_byte_level_vocabulary():
    assert piece_bytes(CALLS_BEGIN, byte_level=True) == CALLS_BEGIN.encode()


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_tokens_bytes_and_offsets_lie_where_their_text_does(kind, tmp_path):
    PreTrainedTokenizerFast(tokenizer_object=vocabulary(kind)[0]).save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)

    @settings(seeded, max_examples=100)
    @given(TEXTS)
    def check(text):
        tokens = tokenizer.encode("a" + text, True, 1000)
        offsets, whole = Offsets(tokenizer, (), tokenizer.drops_space), ("a" + text).encode()
        parts = [b"" if t in tokenizer.special_tokens else tokenizer.token_bytes(t) for t in tokens]
        assert b"".join(parts).removeprefix(b" ") == whole
        for token in tokens:
            offsets.push(token)
        before = (b"".join(parts[:at]).removeprefix(b" ") for at in range(len(tokens)))
        expected = [len(data.decode(errors="ignore")) for data in before]
        assert offsets.starts == offsets_in("a" + text, tokens, tokenizer) == expected

    check()


def test_a_models_sampling_defaults_are_checked_at_the_start(tmp_path):
    assert sampling_defaults(tmp_path) == {}
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.8, "max_new_tokens": 9, "do_sample": true}')
    assert sampling_defaults(tmp_path) == {"top_p": 0.8, "max_tokens": 9}
    (tmp_path / "generation_config.json").write_text('{"top_p": 8}')
    with pytest.raises(SetupError, match=r"top_p.*--sampling-defaults"):
        sampling_defaults(tmp_path)


def test_end_tokens_come_from_both_configs_and_the_tokenizer(tmp_path):
    save(tmp_path, None, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    assert Tokenizer(tmp_path).end_tokens == {2, 7, 8, 9}


def test_a_missing_or_broken_tokenizer_is_a_setup_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(SetupError, match="has no tokenizer"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(SetupError, match="cannot load the tokenizer"):
        Tokenizer(tmp_path)
