"""The habits of GPTQModel 7.6 and llm-compressor 0.15, which are too heavy to be test dependencies."""

import math
import re
import shutil

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

import quantized_models as formats
from quantized_models import write_pair
from tandem.config.errors import SetupError
from tandem_kernels.quantized.packed import dequantize
from test_quantized_models import INT4, assert_equal_and_packed, load, rank_parts
from test_quantized_scales import damaged
from tiny_models import SHAPES, save_model, tiny_model


def assert_loads(config, writer, root, *matrices):
    quantised, exact = write_pair(tiny_model("llama"), root, config, writer, *matrices)
    assert_equal_and_packed(load(quantised), exact)
    return quantised


@pytest.mark.parametrize(("bits", "ones"), [(4, 0x11111111), (8, 0x01010101)])
def test_a_zero_of_0_borrows_from_its_neighbour_in_gptqs_first_version(bits, ones, tmp_path):
    config, second_version = formats.gptq(bits, checkpoint_format="gptq_v2")
    middle, random = 2 ** (bits - 1), torch.Generator().manual_seed(0)

    def writer(weight):
        stored, exact = second_version(weight)
        zeros = torch.where(torch.rand(stored[".scales"].shape, generator=random) < 0.1, 0, middle)
        exact += ((middle - zeros) * stored[".scales"].float()).t().repeat_interleave(32, 1)
        return stored | {".qzeros": pack_to_int32((zeros - middle).to(torch.int8), bits) - ones}, exact

    assert_loads(config | {"sym": False, "checkpoint_format": "gptq"}, writer, tmp_path)


@pytest.mark.parametrize(
    "weights", [{"strategy": "channel"}, {"strategy": "block", "block_structure": [16, 32]}]
)
def test_gptqmodels_fp8_scales_divide(weights, tmp_path):
    _, multiplying = formats.compressed("float-quantized", type="float", **weights)

    def writer(weight):
        stored, exact = multiplying(weight)
        scales = stored[".weight_scale"]
        inverse = 1 / (scales if "block_structure" in weights else scales[:, 0])
        return {".weight": stored[".weight"], ".weight_scale_inv": inverse}, exact

    config = {
        "quant_method": "fp8",
        "weight_scale_semantics": "inverse",
        "weight_block_size": weights.get("block_structure"),
    }
    folder, name = assert_loads(config, writer, tmp_path), "model.layers.0.mlp.up_proj.weight_scale_inv"
    for value in (0, math.inf):
        with pytest.raises(SetupError, match=f"{name} gives scales that are NaN or infinite"):
            load(damaged(folder, tmp_path, name, value))


def test_each_matrix_has_the_settings_of_the_first_pattern_that_it_matches(tmp_path):
    dynamic = {
        r"-:.*\.1\..*o_proj": {},
        r"+:.*down_proj": {"group_size": 16, "sym": False},
        r".*\.(k|v|down)_proj": {"bits": 8},
    }
    by_shape = {(64, 160): formats.gptq(group_size=16, sym=False)[1], (32, 64): formats.gptq(8)[1]}
    config, usual = formats.gptq()
    assert_loads(
        config | {"dynamic": dynamic},
        lambda weight: by_shape.get(weight.shape, usual)(weight),
        tmp_path,
        re.compile(r"(?!.*\.1\..*o_proj).*_proj\.weight"),
    )


def test_awq_that_calls_itself_symmetric_has_its_zeros_read(tmp_path):
    config, writer = formats.awq()
    assert_loads(config | {"zero_point": False}, writer, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ({"dynamic": {".*": {"bits": 3}}}, "bits is 3"),
        ({"dynamic": {"(": {}}}, "is no pattern"),
        ({"dynamic": {".*": 8}}, "dynamic"),
    ],
)
def test_settings_of_gptqmodel_that_cannot_be_followed_are_refused(changes, message, tmp_path):
    config, writer = formats.gptq()
    with pytest.raises(SetupError, match=message):
        load(write_pair(tiny_model("llama"), tmp_path, config | changes, writer)[0])


@pytest.mark.parametrize(
    ("end", "dtype"), [("qzeros", None), ("qzeros", torch.int64), ("g_idx", torch.float32)]
)
def test_gptqs_zeros_and_order_are_checked_even_where_they_are_not_held(end, dtype, tmp_path):
    folder = write_pair(tiny_model("llama"), tmp_path, *formats.gptq())[0]
    stored, name = load_file(folder / "model.safetensors"), f"model.layers.0.mlp.up_proj.{end}"
    tensor = stored.pop(name)
    save_file(stored | ({name: tensor.to(dtype)} if dtype else {}), folder / "model.safetensors")
    with pytest.raises(SetupError, match=name):
        load(folder)


def expert_modules(name, weight):
    """The matrices in one of the model's own tensors, by the names that llm-compressor gives them."""
    at, kind, _ = name.rsplit(".", 2)
    if weight.dim() == 2:
        part = {"w1": "gate", "w3": "up", "w2": "down"}[kind]
        return {f"{at}.{part}_proj": weight}
    parts = ("gate", "up") if kind == "input_linear" else ("down",)
    return {
        f"{at}.experts.{expert}.{part}_proj": matrix
        for expert, both in enumerate(weight)
        for part, matrix in zip(parts, both.chunk(len(parts)), strict=True)
    }


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_experts_that_were_saved_as_modules_with_the_usual_names_are_found(family, tmp_path):
    exact = save_model(tmp_path / "exact", **SHAPES[family] | {"intermediate_size": 64})
    quantised = shutil.copytree(exact, tmp_path / "quantised")
    config, writer = formats.compressed("pack-quantized", **INT4)
    weights = {name: held.clone() for name, held in load_file(exact / "model.safetensors").items()}
    stored = {name: held for name, held in weights.items() if not re.search(r"put_linear|\.w\d", name)}
    for name in weights.keys() - stored.keys():
        for module, matrix in expert_modules(name, weights[name]).items():
            tensors, matrix[:] = writer(matrix)
            stored |= {module + suffix: held.contiguous() for suffix, held in tensors.items()}
    save_file(weights, exact / "model.safetensors", {"format": "pt"})
    save_file(stored, quantised / "model.safetensors")
    formats.edit_config(quantised, quantization_config=config)

    assert_equal_and_packed(load(quantised), exact)
    ours, plain = (rank_parts(folder, 2, 1).mixtures[1].experts for folder in (quantised, exact))
    torch.testing.assert_close(dequantize(ours.up.weight.expert(2)), plain.up.weight[2])
    torch.testing.assert_close(dequantize(ours.down.weight.expert(2)), plain.down.weight[2])
