import pytest
import torch
from packed_operands import CODINGS, as_rounded, fp8_as_a_gpu_rounds_it, random_packed  # noqa: F401

from tandem_kernels.matmul import LIBRARY, Method, Product, matmul_reference
from tandem_kernels.norm import Norm
from tandem_kernels.quantized import library, tiles
from tandem_kernels.quantized.choice import candidates
from tandem_kernels.quantized.matmul import PackedProduct, packed_matmul, packed_matmul_reference
from tandem_kernels.quantized.packed import dequantize, rounded

VECTOR, SKINNY = Method("vector", 1, 128, 128), Method("skinny", 16, 128, 128, 4, 2)
FOLDED, TILED = Method("skinny", 8, 64, 128, 4, 2, folds=2), Method("tiled", 64, 128, 128, 4, 2)


def check(name, form, shape, methods, dtype, device, assert_near):
    tokens, outputs, inputs = shape
    weight, exact = random_packed(name, outputs, inputs, "gate" in form, dtype, device)
    x, residual = (torch.randn(tokens, width, device=device).to(dtype) for width in (inputs, outputs))
    bias = torch.randn(outputs, device=device).to(dtype) if "bias" in form else None
    norm = Norm(torch.randn(inputs, device=device).to(dtype), 1e-5, 1.0) if "norm" in form else None
    product = PackedProduct(weight, bias, norm, "silu" if "gate" in form else None)
    plain = Product(exact, None if bias is None else bias.float(), norm, product.gated)
    for method in methods or candidates(weight, dtype, tokens):
        if weight.coding.rounds and method.kind != "vector":
            wanted = matmul_reference(as_rounded(x, norm, weight.coding), plain._replace(norm=None), method)
        else:
            wanted = matmul_reference(x.float(), plain, method)
        if "add" in form:
            assert_near(packed_matmul(x, product, method, residual.clone(), add=True), wanted + residual)
        else:
            assert_near(packed_matmul(x, product, method), wanted)


@pytest.mark.parametrize("name", CODINGS)
def test_the_reference_gives_the_weights_that_were_packed(name, device, assert_near):
    weight, exact = random_packed(name, 300, 160, True, torch.float32, device)
    assert_near(dequantize(weight), exact)
    x = torch.randn(1, 160, device=device)
    assert_near(packed_matmul_reference(x, PackedProduct(weight), VECTOR), x @ exact.t())


@pytest.mark.parametrize("name", ["fp8 rows", "fp8 blocks", "int8 rows"])
def test_inputs_are_normed_and_rounded_as_torch_rounds_them(name, device):
    x, norm = torch.randn(5, 300, device=device), Norm(torch.randn(300, device=device), 1e-5)
    x[1] = 0
    exact = torch.nn.functional.rms_norm(x, [300], norm.weight, norm.eps)
    found, wanted = as_rounded(x, norm, CODINGS[name]), rounded(exact, CODINGS[name])
    assert (~found.isclose(wanted, rtol=1e-5, atol=0)).sum() <= 2  # ties
    assert 0 < (found - exact).norm() / exact.norm() < 0.03


@pytest.mark.parametrize("name", CODINGS)
def test_each_method_is_right_on_shapes_that_fill_no_tile(name, dtype, device, assert_near):
    last = TILED if CODINGS[name].rounds else LIBRARY
    cases = [("norm gate", (1, 276, 160), VECTOR), ("bias add", (3, 140, 160), SKINNY)]
    if dtype != torch.float32:  # the interpreter is slow
        cases = [("bias add", (1, 140, 256), VECTOR), ("norm gate", (3, 140, 256), FOLDED)]
        cases += [("norm gate", (5, 276, 160), last)]
    elif CODINGS[name].rounds:
        if device.type == "cuda":
            pytest.skip("the matrix instructions sum 8 bits to less than fp32's precision")
        cases += [("bias add", (70, 140, 160), TILED)]
    for form, shape, method in cases:
        check(name, form, shape, [method], dtype, device, assert_near)


def test_fp8_is_right_on_a_gpu_that_cannot_convert_it(monkeypatch, device, assert_near):
    monkeypatch.setattr(tiles, "has_fp8", lambda _: False)
    check("fp8 blocks alone", "norm", (1, 140, 160), [VECTOR, SKINNY], torch.float32, device, assert_near)


@pytest.mark.parametrize("form", ["norm gate bias", "add", "norm"])
def test_deep_gemm_is_given_whole_blocks_and_its_result_is_finished(form, monkeypatch, device, assert_near):
    def by_its_documentation(x, weight, out):
        left = x[0].float() * x[1].repeat_interleave(128, 1)
        right = weight[0].float() * weight[1].repeat_interleave(128, 0).repeat_interleave(128, 1)
        assert weight[1].is_contiguous() and x[1].stride(0) == 1 and x[1].stride(1) % 4 == 0
        out.copy_(left @ right.t())

    monkeypatch.setattr(library, "_deep_gemm", by_its_documentation)
    assert library._works.__wrapped__(device, 128)
    check("fp8 blocks", form, (3, 512, 256), [LIBRARY], torch.float32, device, assert_near)


def test_a_deep_gemm_that_is_broken_or_wrong_is_left_out(monkeypatch, device):
    def broken(x, weight, out):
        raise RuntimeError("no nvcc")

    for stand_in in (broken, lambda x, weight, out: out.zero_()):
        monkeypatch.setattr(library, "_deep_gemm", stand_in)
        assert not library._works.__wrapped__(device, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.parametrize("tokens", [1, 7, 64, 2500])
@pytest.mark.parametrize(
    ("outputs", "inputs", "form"),
    [(24576, 4096, "norm gate"), (4096, 12288, "add"), (2112, 7168, "norm")],  # the last is DeepSeek V3's
)
def test_every_candidate_is_right_at_real_shapes(name, tokens, outputs, inputs, form, device, assert_near):
    check(name, form, (tokens, outputs, inputs), None, torch.bfloat16, device, assert_near)
