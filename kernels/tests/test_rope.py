import pytest
import torch

from tandem_kernels.cache import fp8_rows, read_pages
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


@pytest.mark.parametrize(("dim", "page_size"), [(128, 64), (24, 64), (32, 16)])
def test_an_fp8_cache_holds_each_row_as_torch_rounds_it_whatever_its_size(dim, page_size, device):
    sizes = torch.tensor([0, 1e-20, 1e-3, 1, 447, 449, 6e4, 1e30], device=device)
    qkv = torch.randn(8, 3, dim, device=device) * sizes[:, None, None]
    qkv[..., ::3] *= 1e-5  # into the subnormal codes
    unturned = Rotary(torch.tensor([[1.0, 0.0]], device=device).repeat_interleave(dim // 2, dim=1))
    slots = torch.tensor([0, 1, 15, page_size, -1, page_size + 9, 3 * page_size - 1, 5], device=device).int()
    pools = torch.zeros(2, 3, 2, 1, fp8_rows(page_size, dim), dim, dtype=torch.uint8, device=device)

    rope_and_store_reference(qkv.clone(), pools[0], unturned, torch.zeros_like(slots), slots, None)
    rope_and_store(qkv.clone(), pools[1], unturned, torch.zeros_like(slots), slots, None)

    exact, found = (read_pages(pool, torch.arange(3), torch.float64)[:, 0] for pool in pools)
    assert found.equal(exact)
    held, given = found[:, slots[slots >= 0]], qkv[slots >= 0, 1:].transpose(0, 1).double()
    assert ((held - given).abs() <= given.abs() / 16 + given.abs().amax(2, keepdim=True) / 2**17).all()
    assert found.count_nonzero() == held.count_nonzero()
