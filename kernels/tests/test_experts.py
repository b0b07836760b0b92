import pytest
import torch

from tandem_kernels.experts import Experts, add_experts, add_experts_reference


def check(tokens, count, chosen, hidden, inner, dtype, device, assert_near, renormalise=True, padding=0):
    def random(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    up, down = (
        random(count, 2 * inner, hidden, scale=hidden**-0.5),
        random(count, hidden, inner, scale=inner**-0.5),
    )
    x, residual, logits = random(tokens, hidden), random(tokens, hidden, scale=0.1), random(tokens, count)
    logits[:, 1] = -50  # an expert with no token
    logits[:, 2] += 3  # and one with nearly all
    exact = residual.float().clone()
    add_experts_reference(
        exact, x.float(), logits, Experts(up.float(), down.float(), chosen, renormalise, 0.7)
    )
    real = tokens - padding
    x[real:], logits[real:] = torch.nan, torch.nan

    add_experts(residual, x, logits, Experts(up, down, chosen, renormalise, 0.7))

    assert_near(residual[:real], exact[:real])


@pytest.mark.parametrize(("tokens", "renormalise", "padding"), [(1, True, 0), (5, False, 2), (21, True, 0)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_experts_equal_the_reference_at_odd_sizes(tokens, renormalise, padding, dtype, device, assert_near):
    check(tokens, 6, 3, 80, 48, dtype, device, assert_near, renormalise, padding)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 256, 700, 3000])
def test_experts_equal_the_reference_in_qwen3_30b_shapes(tokens, device, assert_near):
    check(tokens, 128, 8, 2048, 768, torch.bfloat16, device, assert_near, padding=tokens // 7)
