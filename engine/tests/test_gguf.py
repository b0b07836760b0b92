"""GGUF files that the `gguf` package wrote: their weights, their tokenizer, and the refusal of bad ones."""

import struct
import subprocess
import sys

import gguf
import pytest
from transformers import Qwen2Tokenizer

from quantized_models import add_vocabulary, finish, write_gguf
from tandem.api.tokenizer import Tokenizer
from tandem.config.errors import SetupError
from tandem.weights.gguf.header import read_header
from tandem.weights.gguf.vocabulary import tokenizer_of
from tandem.weights.source import model_folder
from test_quantized_models import assert_equal_and_packed, load
from tiny_models import SHAPES, SMOL, TEMPLATE, save_model, tiny_model

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
LLAMA3 = SHAPES["llama"]["rope_parameters"] | {"original_max_position_embeddings": 8192}
MODELS = {
    "llama": SIZES | {"rope_parameters": LLAMA3, "max_position_embeddings": 16384},
    "qwen2": {"use_sliding_window": False},
    "qwen3": SIZES,
    "qwen3_moe": SIZES | {"moe_intermediate_size": 256, "num_experts": 4, "mlp_only_layers": []},
}
TEXT = "It's 12345  o'clock,\n\n   HE'LL say:\tnaïve 日本語 🙂<|im_end|> x2"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("family", "usual", "others"),
    [
        ("llama", "Q4_K", {"attn_v": "Q6_K", "ffn_down": "Q5_K", "attn_output": "Q3_K", "output": "Q2_K"}),
        ("qwen2", "Q4_0", {"attn_k": "Q4_1", "ffn_down": "Q5_0", "attn_output": "Q5_1", "output": "BF16"}),
        ("qwen3", "Q8_0", {"ffn_up": "F16", "token_embd": "Q6_K"}),
        ("qwen3_moe", "Q4_K", {"ffn_down_exps": "Q6_K"}),
    ],
)
def test_a_file_equals_the_weights_that_its_library_reads(family, usual, others, tmp_path):
    source = save_model(tmp_path / "source", **SHAPES[family] | MODELS[family])
    file, exact = write_gguf(source, tmp_path, lambda name: others.get(name.split(".")[-2], usual))
    assert_equal_and_packed(load(file), exact)


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_a_rope_factor_with_no_type_is_linear(key, tmp_path):
    rope = {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}
    source = save_model(tmp_path / "source", **SHAPES["llama"] | SIZES | rope)
    file, exact = write_gguf(source, tmp_path, lambda _: "Q8_0", floats=[(key, 4.0)])
    assert_equal_and_packed(load(file), exact)


def test_an_unusual_rope_setting_is_refused(tmp_path):
    unusual = [("rope.scaling.yarn_beta_fast", 8.0)]
    file, _ = write_gguf(tiny_model("qwen3"), tmp_path, lambda _: "F32", floats=unusual)
    with pytest.raises(SetupError, match="yarn_beta_fast is not 32"):
        load(file)


def read_back(tmp_path, fill):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    fill(writer)
    finish(writer)
    return tokenizer_of(read_header(tmp_path / "vocabulary.gguf").metadata)[0]


def test_byte_pairs_are_cut_as_the_models_own_tokenizers_cut_them(tmp_path):
    folder = model_folder(SMOL, weights=False)
    ours = read_back(tmp_path, lambda writer: add_vocabulary(writer, folder, "smollm"))
    theirs = ours.from_file(str(folder / "tokenizer.json"))
    assert ours.encode(TEXT).ids == theirs.encode(TEXT).ids
    assert ours.decode(ours.encode(TEXT).ids, skip_special_tokens=False) == TEXT

    own = {"model": "gpt2", "pre": "qwen2", "tokens": ["a"]}
    qwen = tokenizer_of({f"tokenizer.ggml.{key}": value for key, value in own.items()})[0].pre_tokenizer
    assert qwen.pre_tokenize_str(TEXT) == Qwen2Tokenizer().backend_tokenizer.pre_tokenizer.pre_tokenize_str(
        TEXT
    )


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = ["bc", "▁a", "ab", "▁abc", "cb", "▁", "a", "b", "c"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]

    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_scores([0.0] * 259 + [-1.0 - rank for rank in range(len(pieces))])
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(pieces))
        writer.add_bos_token_id(1)

    ours, text = read_back(tmp_path, fill), "abc cabcb é"
    assert ours.encode(text).tokens == ["<s>", "▁abc", "▁", "c", "a", "bc", "b", "▁", "<0xC3>", "<0xA9>"]
    assert ours.decode(ours.encode(text).ids) == text


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_gguf(tiny_model("qwen3"), tmp_path_factory.mktemp("gguf"), lambda _: "Q8_0")[0]


def test_a_router_gets_the_tokenizer_and_the_template_without_torch(small):
    script = "import sys, tandem.weights.source as s; s.model_folder(sys.argv[1], False)"
    script += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, small], check=True)
    ours, theirs = Tokenizer(model_folder(str(small), weights=False)), Tokenizer(tiny_model("qwen3"))
    assert ours.encode(TEXT, True, 999) == theirs.encode(TEXT, True, 999)
    assert (ours.end_tokens, ours.auto.chat_template) == (theirs.end_tokens, TEMPLATE)


def test_a_file_and_its_checkpoint_may_draft_for_each_other(small):
    for model, draft in ((small, tiny_model("qwen3")), (tiny_model("qwen3"), small)):
        assert load(model, speculate="draft", draft_model=str(draft)).capacity.speculation


def with_type(data, number):
    name = b"blk.0.attn_q.weight"
    at = data.index(name) + len(name) + 4 + 2 * 8
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: b"", "does not start as a GGUF file"),
        (lambda data: b"GGUF\x09" + data[5:], "version 9"),
        (
            lambda data: with_type(data, 20),
            "attn_q.weight has type 20, which is not supported; these are: F32",
        ),
        (lambda data: data.replace(b"qwen3", b"mamba"), "architecture mamba is not supported"),
        (lambda data: data.replace(b"gpt-2", b"jais2"), "pre-tokenizer, jais2, is not supported"),
        (lambda data: data.replace(b"block_count", b"other_count"), "lacks 'block_count'"),
        (lambda data: data.replace(b"ffn_norm", b"ssm_norm"), "has the tensor blk.0.ssm_norm"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(small, damage, message, tmp_path):
    (file := tmp_path / "bad.gguf").write_bytes(damage(small.read_bytes()))
    with pytest.raises(SetupError, match=message):
        load(file)


def test_a_folder_of_gguf_files_says_how_to_name_one(small):
    with pytest.raises(SetupError, match=r"FILE\.gguf"):
        load(small.parent)
    with pytest.raises(SetupError, match="does not exist"):
        load(small.with_name("other.gguf"))
