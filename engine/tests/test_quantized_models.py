"""Each quantised format gives the logits of its dequantised weights in transformers, and stays packed."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantized_models as formats
from quantized_models import compressed, edit_config, write_pair
from tandem.bench.accuracy import compare
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.config.sharding import Sharding
from tandem.layers.formats import choose_format, packing
from tandem.layers.linear import PackedLinear
from tandem.layers.parts import Parts
from tandem.models.registry import read_config
from tandem.parallel.ranks import make_ranks
from tandem.runner import tuning
from tandem.runner.build import load_runner
from tandem.runner.load import load_model
from tandem.runner.residence import open_checkpoint
from tandem.runner.updates import Update
from tandem_kernels.quantized.packed import dequantize
from tandem_kernels.suite import TORCH
from test_gpu_engine import random_prompts
from tiny_models import SHAPES, save_model, tiny_model

BYTES = {"num_bits": 8, "strategy": "token", "dynamic": True}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
PLAIN_INT4 = {"group_0": {"targets": ["Linear"], "weights": INT4}}
FORMATS = {
    "fp8 blocks": formats.fp8_blocks,
    "fp8 tensors": formats.fp8_tensors,
    "fp8 rows": lambda: compressed(
        "float-quantized", BYTES | {"type": "float"}, type="float", strategy="channel"
    ),
    "int8 rows": lambda: compressed("int-quantized", BYTES, strategy="channel"),
    "int8 uneven": lambda: compressed("int-quantized", strategy="channel", symmetric=False),
    "w4a16": lambda: compressed("pack-quantized", **INT4),
    "w4a16 uneven": lambda: compressed("pack-quantized", **INT4, symmetric=False),
    "w4a16 ordered": formats.compressed_ordered,
    "w8a16": lambda: compressed("pack-quantized", strategy="channel"),
    "awq": formats.awq,
    "gptq": formats.gptq,
    "gptq ordered": lambda: formats.gptq(sym=False, desc_act=True),
    "gptq 8 v2": lambda: formats.gptq(8, -1, sym=False, checkpoint_format="gptq_v2"),
    "mxfp4": formats.mxfp4,
}
# Blocks of 128 need more than one block. Gate and up end in a part of one.
WIDE = {"hidden_size": 256, "intermediate_size": 448, "head_dim": 64, "num_hidden_layers": 1}
SIZES = {
    "wide": ("llama", WIDE),
    "wide experts": (
        "qwen3_moe",
        WIDE | {"moe_intermediate_size": 384, "num_experts": 3, "mlp_only_layers": []},
    ),
    "experts": ("qwen3_moe", {"moe_intermediate_size": 64}),
    "one layer": ("llama", {"num_hidden_layers": 1, "intermediate_size": 32}),
    "gpt_oss": ("gpt_oss", {"intermediate_size": 96}),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def source(model):
        if model not in SIZES:
            return tiny_model(model)
        family, sizes = SIZES[model]
        return save_model(tmp_path_factory.mktemp("source"), **SHAPES[family] | sizes)

    @functools.cache
    def made(model, format):
        torch.manual_seed(0)
        return write_pair(source(model), tmp_path_factory.mktemp("pair"), *FORMATS[format]())

    return made


def load(folder, **settings):
    settings = EngineSettings(dtype="float32", kv_tokens=256, step_tokens=48, max_running=4, **settings)
    return load_runner(str(folder), settings, lambda _: None)


def assert_equal_and_packed(runner, exact):
    errors = compare(runner, exact, random_prompts([2, 37]), [4, 2])
    assert errors.acceptable, str(errors)
    parts = runner.residence.parts
    packed = sum(target.numel() for target in parts.targets.values() if target.dtype == torch.uint8)
    assert packed and all(mixture.experts.tensors[0].dtype == torch.uint8 for mixture in parts.mixtures)


@pytest.mark.parametrize(
    ("model", "format"),
    [
        *(("llama", format) for format in FORMATS if format not in ("fp8 blocks", "mxfp4")),
        ("wide", "fp8 blocks"),
        ("wide experts", "fp8 blocks"),
        ("deepseek_v3", "fp8 blocks"),
        ("phi3", "fp8 blocks"),
        ("qwen2", "awq"),
        ("experts", "awq"),
        ("experts", "gptq ordered"),
        ("mixtral", "int8 rows"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_quantised_checkpoint_equals_its_dequantised_weights(model, format, pair, monkeypatch):
    monkeypatch.setattr(packing, "WEIGHTS_AT_ONCE", 1)  # so that readers take several turns
    quantised, exact = pair(model, format)
    assert_equal_and_packed(load(quantised), exact)


@pytest.mark.parametrize(
    ("model", "method"),
    [("qwen2_moe", "fp8"), ("granitemoe", "fp8"), ("qwen3", "int8"), ("qwen3_moe", "int4")],
)
def test_quantising_at_load_rounds_as_the_libraries_do(model, method, tmp_path):
    round_matrix = formats.fp8_at_load if method == "fp8" else formats.torchao_at_load(int(method[-1]))

    def writer(weight):
        return {}, round_matrix(weight.flatten(0, -2))[1].reshape(weight.shape)

    matrices = re.compile(r".*(_proj|put_linear)\.weight")
    _, exact = write_pair(tiny_model(model), tmp_path, None, writer, matrices)
    assert_equal_and_packed(load(tiny_model(model), quantization=method), exact)


def test_triton_kernels_serve_the_model_as_the_references_do(pair):
    quantised, exact = pair("one layer", "gptq ordered")
    errors = compare(load(quantised, attention="triton"), exact, random_prompts([3]), [2])
    assert errors.acceptable, str(errors)


def test_a_matrix_that_the_checkpoint_left_exact_is_held_so(tmp_path):
    some = re.compile(r"model\.layers\.(0\..*_proj|1\.self_attn\.q_proj)\.weight")
    quantised, exact = write_pair(tiny_model("llama"), tmp_path, *formats.awq(), some)
    runner = load(quantised)
    assert_equal_and_packed(runner, exact)
    assert [isinstance(linear, PackedLinear) for linear in runner.residence.parts.linears[:8]] == [
        True
    ] * 4 + [False] * 4


def rank_parts(folder, tp, rank, **settings):
    make, config = read_config(folder)
    format = choose_format(folder, EngineSettings(**settings))
    parts = Parts(torch.device("cpu"), torch.float32, TORCH, format, make_ranks(Sharding(tp), rank))
    make(config, 8, parts)
    open_checkpoint(folder, parts.targets).copy_to(parts.targets, lambda _: None, parts.readers)
    return parts


@pytest.mark.parametrize(
    ("model", "format", "tp"),
    [
        ("wide", "fp8 blocks", 2),
        ("wide", "fp8 blocks", 4),
        ("wide experts", "fp8 blocks", 2),
        ("llama", "awq", 2),
        ("llama", "w4a16 uneven", 2),
        ("llama", "gptq 8 v2", 4),
        ("gpt_oss", "mxfp4", 2),
    ],
)
def test_each_rank_holds_its_share_of_the_same_weights_though_that_cuts_groups(model, format, tp, pair):
    for rank in range(tp):
        ours, plain = (rank_parts(folder, tp, rank) for folder in pair(model, format))
        for linear, wanted in zip(ours.linears, plain.linears, strict=True):
            if isinstance(linear, PackedLinear):
                torch.testing.assert_close(dequantize(linear.product.weight), wanted.product.weight)
        for mixture, wanted in zip(ours.mixtures, plain.mixtures, strict=True):
            for side in ("up", "down"):
                found = dequantize(getattr(mixture.experts, side).weight.expert(2))
                torch.testing.assert_close(found, getattr(wanted.experts, side).weight[2])


def test_ranks_that_quantise_at_load_get_the_weights_that_one_would():
    whole, *halves = (
        dequantize(rank_parts(tiny_model("llama"), *place, quantization="fp8").linears[3].product.weight)
        for place in ((1, 0), (2, 0), (2, 1))
    )
    assert torch.cat(halves, 1).equal(whole)


@pytest.mark.parametrize(
    ("format", "tp", "message"),
    [
        ("awq", 4, "only at multiples of 16.*work are 1, 2$"),
        ("gptq ordered", 2, "activation order.*work are 1$"),
    ],
)
def test_a_cut_that_cannot_be_is_refused_with_the_sizes_that_work(format, tp, message, pair):
    ranks = make_ranks(Sharding(tp), 0)
    with pytest.raises(SetupError, match=message):
        load_model(str(pair("llama", format)[0]), EngineSettings(tp=tp), lambda _: None, ranks)


def test_the_tuning_keeps_formats_apart_and_can_launch_each_candidate():
    linears = [
        rank_parts(tiny_model("llama"), 1, 0, quantization=method).linears[0]
        for method in (None, "fp8", "int4")
    ]
    kinds = list(map(tuning._kind, linears))
    assert len(set(kinds)) == 3 and kinds[0] == "128x64 torch.float32 norm"  # as existing caches have it
    for linear in linears[1:]:
        chains = tuning._chains([linear], 16)
        assert {method.kind for method in chains} == {"skinny", "library"}
        assert all(launch().shape == (16, 128) for [launch] in chains.values())


def test_block_scaled_experts_give_dispatch_their_tokens_in_fp8(pair, monkeypatch):
    folder = pair("wide experts", "fp8 blocks")[0]
    assert rank_parts(folder, 1, 0).mixtures[0].experts.to_fp8 is None
    monkeypatch.setattr(packing, "rounding_pays", lambda parts, code: True)
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    x = x.cuda() if torch.cuda.is_available() else x
    codes, scales = rank_parts(folder, 1, 0).mixtures[0].experts.to_fp8(x)
    assert (codes.dtype, codes.shape, scales.is_contiguous()) == (torch.float8_e4m3fn, x.shape, True)
    torch.testing.assert_close(scales, x.view(3, 2, 128).abs().amax(2) / 448)


def test_pages_are_named_by_the_format():
    runners = [load(tiny_model("llama"), quantization=method) for method in (None, "fp8", "int8", "fp8")]
    names = [runner.capacity.fingerprint for runner in runners]
    assert len(set(names)) == 3 and names[1] == names[3]


def test_a_quantised_model_gives_its_memory_back_but_is_not_updated_or_saved(pair, tmp_path):
    quantised, exact = pair("llama", "awq")
    residence = (runner := load(quantised)).residence
    with pytest.raises(SetupError, match="quantised with awq"):
        Update("next", residence)
    with pytest.raises(SetupError, match="quantised with awq"):
        residence.save(tmp_path / "saved")
    residence.release(runner.cool_down)
    residence.retake()
    runner.warm_up(lambda _: None)
    assert_equal_and_packed(runner, exact)


def test_settings_that_do_not_suit_the_checkpoint_are_refused(pair, tmp_path):
    with pytest.raises(SetupError, match="quantised already, with awq"):
        load(pair("llama", "awq")[0], quantization="fp8")
    load(tiny_model("llama")).residence.save(tmp_path / "sharded")
    with pytest.raises(SetupError, match="sharded checkpoint cannot be quantised"):
        load(tmp_path / "sharded", quantization="fp8")


def test_a_model_from_transformers_code_is_quantised_or_else_refused(tmp_path):
    source = save_model(tmp_path / "cohere", "cohere", pad_token_id=None)
    _, exact = write_pair(source, tmp_path, None, lambda weight: ({}, formats.fp8_at_load(weight)[1]))
    assert_equal_and_packed(load(source, quantization="fp8"), exact)
    with pytest.raises(SetupError, match="none of this model's matrices can be quantised"):
        load(save_model(tmp_path / "gpt2", "gpt2"), quantization="fp8")


def test_an_embedder_saved_without_its_trunks_prefix_is_quantised(tmp_path):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "bare")
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name.removeprefix("model."): held for name, held in tensors.items()}, folder / "model.safetensors"
    )
    bare, whole = (rank_parts(source, 1, 0, quantization="fp8") for source in (folder, tiny_model("qwen3")))
    assert all(target.equal(whole.targets[name]) for name, target in bare.targets.items())


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        (
            "awq",
            {"quant_method": "bitsandbytes"},
            "with bitsandbytes, which is not supported; these are: fp8",
        ),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"group_size": 64}, r"is torch.float16 \[2, 64\].*calls for floats \[1, 64\]"),
        ("awq", {"group_size": 24}, "groups of 24"),
        ("awq", {"quant_method": "gptq"}, "calls for torch.int32"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "has zero points.*`checkpoint_format`"),
        ("w4a16 uneven", {"config_groups": PLAIN_INT4}, "has zero points"),
        ("w4a16 ordered", {"config_groups": PLAIN_INT4}, "has an activation order"),
        ("gptq ordered", {"desc_act": False}, "has an activation order"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized' in int4 is not supported"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("fp8 tensors", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
    ],
)
def test_a_kind_that_is_unknown_or_misdescribed_is_refused(format, changes, message, pair, tmp_path):
    folder = shutil.copytree(pair("llama", format)[0], tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | changes)
    with pytest.raises(SetupError, match=message):
        load(folder)


@pytest.mark.parametrize("format", ["gptq", "w4a16"])
def test_a_config_that_leaves_the_quantisation_out_is_named_as_the_cause(format, pair, tmp_path):
    edit_config(
        folder := shutil.copytree(pair("llama", format)[0], tmp_path / "copy"), quantization_config=None
    )
    with pytest.raises(SetupError, match=r"has the quantised .*q_proj.*`quantization_config`"):
        load(folder)


def test_matrices_of_one_product_must_have_one_activation_order(pair, tmp_path):
    file = shutil.copytree(pair("llama", "gptq ordered")[0], tmp_path / "copy") / "model.safetensors"
    tensors, name = (
        load_file(pair("llama", "gptq ordered")[0] / file.name),
        "model.layers.1.mlp.up_proj.g_idx",
    )
    for groups, message in (
        (tensors[name].flip(0), "different activation orders"),
        (tensors[name] * 0, "groups of 32"),
    ):
        save_file(tensors | {name: groups}, file)
        with pytest.raises(SetupError, match=message):
            load(file.parent)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "format"), [("wide", "fp8 blocks"), ("wide experts", "fp8 blocks"), ("wide", "int8 rows")]
)
def test_rounding_inputs_under_graphs_moves_logits_only_a_little(model, format, pair):
    quantised, exact = pair(model, format)
    settings = EngineSettings(dtype="bfloat16", kv_tokens=1024, attention="triton", step_tokens=512)
    runner = load_runner(str(quantised), settings, lambda _: None)
    assert runner.residence.parts.linears[0].product.weight.coding.rounds
    assert compare(runner, exact, random_prompts([2, 37, 300]), [14, 4, 6]).ours.median() < 0.2
