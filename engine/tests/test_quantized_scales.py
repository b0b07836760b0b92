"""Scales and offsets that are not finite, as stored or as held, are refused with their tensor's name."""

# ruff: noqa: F811
import math
import re
import shutil

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from quantized_models import write_gguf
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.runner.load import load_model
from test_gguf import MODELS, own_cache  # noqa: F401
from test_quantized_models import pair  # noqa: F401
from tiny_models import SHAPES, save_model, tiny_model

DENSE, EXPERT = "model.layers.1.mlp.down_proj", "model.layers.0.mlp.experts.2.up_proj"
STACKED, OUTPUT = "model.layers.1.mlp.experts", "model.layers.0.self_attn.o_proj"


def load(model, dtype="float32", **settings):
    return load_model(str(model), EngineSettings(device="cpu", dtype=dtype, **settings), lambda _: None)


def damaged(source, root, name, value):
    """A copy in which the last number of one tensor is `value`."""
    tensors = load_file(source / "model.safetensors")
    tensors[name] = tensors[name].clone()
    tensors[name].view(-1)[-1] = value
    folder = shutil.copytree(source, root / "damaged", dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return folder


def refusal(name, cause):
    return pytest.raises(SetupError, match=f"checkpoint's {re.escape(name)} gives {cause}")


@pytest.mark.parametrize(
    ("model", "format", "name"),
    [
        ("wide", "fp8 blocks", "model.layers.0.mlp.gate_proj.weight_scale_inv"),
        ("llama", "fp8 tensors", f"{DENSE}.weight_scale"),
        ("llama", "int8 uneven", f"{DENSE}.weight_scale"),
        ("llama", "w4a16", f"{DENSE}.weight_scale"),
        ("llama", "awq", f"{DENSE}.scales"),
        ("llama", "gptq ordered", f"{DENSE}.scales"),
        ("wide experts", "fp8 blocks", f"{EXPERT}.weight_scale_inv"),
        ("experts", "w4a16 uneven", f"{EXPERT}.weight_scale"),
        ("experts", "awq", f"{EXPERT}.scales"),
        ("experts", "gptq", f"{EXPERT}.scales"),
        ("deepseek_v3", "fp8 blocks", "model.layers.0.self_attn.kv_b_proj.weight_scale_inv"),  # dequantised
    ],
)
def test_a_scale_that_is_not_finite_is_refused(model, format, name, pair, tmp_path):
    for value in (math.nan, math.inf, -math.inf):
        with refusal(name, r"\w+ that are NaN or infinite"):
            load(damaged(pair(model, format)[0], tmp_path, name, value))


@pytest.mark.parametrize("name", [f"{STACKED}.gate_up_proj_scales", f"{STACKED}.down_proj_scales"])
def test_mxfp4s_nan_is_refused(name, pair, tmp_path):
    with refusal(name, "scales that are NaN or infinite"):
        load(damaged(pair("gpt_oss", "mxfp4")[0], tmp_path, name, 255))


@pytest.mark.parametrize(
    ("model", "format", "name", "value", "what"),
    [
        ("llama", "w4a16", f"{DENSE}.weight_scale", 1e5, "scales"),
        ("llama", "int8 uneven", f"{DENSE}.weight_scale", 65504, "offsets"),
        ("gpt_oss", "mxfp4", f"{STACKED}.gate_up_proj_scales", 127 + 16, "scales"),
        ("deepseek_v3", "fp8 blocks", "model.layers.0.self_attn.kv_b_proj.weight_scale_inv", 1e3, "weights"),
    ],
)
def test_what_overflows_float16_is_refused_and_loads_in_bfloat16(
    model,
    format,
    name,
    value,
    what,
    pair,
    tmp_path,
):
    folder = damaged(pair(model, format)[0], tmp_path, name, value)
    with refusal(name, f"{what} of up to .* overflow torch.float16.*--dtype bfloat16"):
        load(folder, "float16")
    assert all(target.isfinite().all() for target in load(folder, "bfloat16").parts.targets.values())


@pytest.mark.parametrize(
    ("model", "method", "name"),
    [
        ("llama", "fp8", f"{DENSE}.weight"),
        ("llama", "int4", f"{DENSE}.weight"),
        ("granitemoe", "int8", "model.layers.0.block_sparse_moe.input_linear.weight"),
    ],
)
def test_a_weight_that_is_not_finite_is_not_rounded_at_load(model, method, name, tmp_path):
    for value in (math.nan, math.inf):
        with refusal(name, r"\w+ that are NaN or infinite"):
            load(damaged(tiny_model(model), tmp_path, name, value), quantization=method)


@pytest.mark.parametrize(
    ("kind", "theirs", "at", "value", "name", "cause"),
    [
        ("Q8_0", "blk.0.attn_output", 0, math.nan, OUTPUT, "scales that are NaN"),
        ("Q4_1", "blk.0.attn_output", 2, math.inf, OUTPUT, "offsets that are NaN"),
        ("Q4_0", "token_embd", 0, math.inf, "model.embed_tokens", "weights that are NaN"),
        ("Q4_K", "blk.0.ffn_up_exps", 2, math.nan, EXPERT, "offsets that are NaN"),
        # Finite in the file's fp16, until a K-quant's two levels of scales are multiplied out.
        ("Q6_K", "blk.0.attn_output", 208, 6e4, OUTPUT, "scales .* overflow"),
    ],
)
def test_a_gguf_block_that_is_not_finite_is_refused(kind, theirs, at, value, name, cause, tmp_path):
    source = save_model(tmp_path / "source", **SHAPES["qwen3_moe"] | MODELS["qwen3_moe"] | {"num_experts": 3})
    file = write_gguf(source, tmp_path, lambda _: kind)[0]
    tensor = next(found for found in gguf.GGUFReader(file, "r+").tensors if found.name == f"{theirs}.weight")
    last_block = tensor.data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])[-1]
    last_block[at : at + 2].view(np.float16)[0] = value
    with refusal(f"{name}.weight", cause):
        load(file, "float16")
