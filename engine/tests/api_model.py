"""A model with no weights whose template thinks and calls tools, and rows for a scripted worker to send."""

import atexit
import functools
import json
import shutil
import struct
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from tiny_models import save_tokenizer

END = 511
VOCAB = 520
TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city now",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
NOW = {"type": "function", "function": {"name": "now"}}


@functools.cache
def tool_model():
    """`fake_worker.text_model`'s tokens, and markers. Those that start calls are special tokens."""
    folder = Path(tempfile.mkdtemp(prefix="tandem-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "</tool_call>"])
    tokenizer.add_tokens(
        ["<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>"], special_tokens=True
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama", "hidden_size": 20000, "head_dim": 64}')
    (folder / "generation_config.json").write_text(
        json.dumps({"temperature": 0.5, "top_k": 20, "top_p": None})
    )
    return folder


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(tool_model())


def ids(text):
    return tokenizer().encode(text)


def row(logprob, top=()):
    """Of logprobs, at rank 2."""
    return struct.pack(f"<fi{len(top)}i{len(top)}f", logprob, 2, *(t for t, _ in top), *(p for _, p in top))
