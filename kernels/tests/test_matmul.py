import pytest
import torch

from tandem_kernels.activation import gate, gate_reference
from tandem_kernels.matmul import LIBRARY, Method, Product, matmul, matmul_reference
from tandem_kernels.matmul_choice import candidates, usual_method
from tandem_kernels.norm import Norm, rms_norm, rms_norm_reference

FORMS = ["norm bias", "norm gate", "offset norm gelu", "bias add"]


def operands(tokens, outputs, inputs, form, dtype, device):
    def random(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    product = Product(
        random(outputs, inputs, scale=inputs**-0.5),
        random(outputs) if "bias" in form else None,
        Norm(random(inputs), 1e-5, float("offset" in form)) if "norm" in form else None,
        "silu" if "gate" in form else "gelu" if "gelu" in form else None,
    )
    return random(tokens, inputs, scale=3), product, random(tokens, outputs) if "add" in form else None


def exactly(x, product, residual):
    weight, bias, norm, gated = product
    exact = Product(weight.float(), None if bias is None else bias.float(), norm, gated)
    y = matmul_reference(x.float(), exact, LIBRARY)
    return y if residual is None else y + residual


def run(x, product, residual, method):
    if residual is None:
        return matmul(x, product, method)
    return matmul(x, product, method, residual.clone(), add=True)


@pytest.mark.parametrize("width", [96, 4096])
def test_norm_equals_torchs_own(width, dtype, device, assert_near):
    x = torch.randn(5, width, device=device).to(dtype) * 30
    norm = Norm(torch.randn(width, device=device).to(dtype), 1e-6)
    exact = torch.nn.functional.rms_norm(x.double(), [width], norm.weight.double(), norm.eps)
    assert_near(rms_norm(x, norm), exact)
    assert_near(rms_norm_reference(x, norm), exact)
    assert_near(rms_norm(x, norm, x.clone() / 30), exact + x / 30)


def test_gate_takes_alternating_columns(dtype, device, assert_near):
    gates, ups = torch.randn(2, 3, 1100, device=device).to(dtype) * 4
    x = torch.stack([gates, ups], dim=2).flatten(1)
    exact = torch.nn.functional.silu(gates.double()) * ups
    assert_near(gate(x), exact)
    assert_near(gate_reference(x), exact)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("tokens", "method"),
    [
        (7, LIBRARY),
        (1, Method("vector", 1, 16)),
        (19, Method("skinny", 16, 32, 64, 4, 2)),
        (3, Method("skinny", 4, 16, 16, 4, 2, folds=4)),
        (70, Method("tiled", 64, 64, 32, 4, 2)),
    ],
    ids=lambda value: getattr(value, "kind", value),
)
def test_each_method_is_right_on_shapes_that_fill_no_tile(tokens, method, form, dtype, device, assert_near):
    x, product, residual = operands(tokens, 148, 80, form, dtype, device)
    assert_near(run(x, product, residual, method), exactly(x, product, residual))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 7, 24, 64, 200, 2500])
@pytest.mark.parametrize(
    ("outputs", "inputs", "form"), [(6144, 4096, "norm"), (24576, 4096, "norm gate"), (4096, 12288, "add")]
)
def test_every_candidate_is_right_at_a_real_models_shapes(tokens, outputs, inputs, form, device, assert_near):
    x, product, residual = operands(tokens, outputs, inputs, form, torch.bfloat16, device)
    exact = exactly(x, product, residual)
    for method in {usual_method(product, tokens), *candidates(product, tokens)}:
        assert_near(run(x, product, residual, method), exact)
