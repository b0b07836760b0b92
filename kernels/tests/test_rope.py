import pytest
import torch

from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary, rope_and_store, rope_and_store_reference


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "turned", "neighbours", "normed"),
    [(32, 8, 128, 128, False, True), (9, 3, 80, 60, False, False), (4, 2, 32, 16, True, True)],
)
def test_queries_turn_and_only_real_tokens_reach_the_cache(
    heads, kv_heads, dim, turned, neighbours, normed, dtype, device, assert_near
):
    qkv = torch.randn(5, heads + 2 * kv_heads, dim, device=device).to(dtype)
    pool = torch.randn(4, 3, 2, kv_heads, 16, dim, device=device).to(dtype)
    turn = torch.rand(50, turned // 2, device=device) * 6.3
    angles = Rotary(torch.cat([turn.cos(), turn.sin()], dim=1), neighbours)
    positions = torch.tensor([0, 49, 7, 0, 8], dtype=torch.int32, device=device)
    slots = torch.tensor([63, 0, 17, -1, 18], dtype=torch.int32, device=device)
    norms = (
        tuple(Norm(torch.randn(dim, device=device).to(dtype), 1e-6, float(neighbours)) for _ in "qk")
        if normed
        else None
    )
    exact_qkv, exact_pool = qkv.double(), pool.double()

    rope_and_store_reference(exact_qkv, exact_pool[:, 1], angles, positions, slots, norms)
    rope_and_store(qkv, pool[:, 1], angles, positions, slots, norms)

    assert_near(qkv, exact_qkv)
    assert_near(pool, exact_pool)
