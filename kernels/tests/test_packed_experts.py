import pytest
import torch
from packed_operands import as_rounded, fp8_as_a_gpu_rounds_it, random_packed  # noqa: F401

from tandem_kernels.experts import Grouped, add_token_reference, grouped_reference
from tandem_kernels.quantized import experts
from tandem_kernels.quantized.experts import PackedGrouped
from tandem_kernels.quantized.inputs import in_bytes
from tandem_kernels.routing import Pairs, Routes

NAMES = ["fp8 rows", "fp8 blocks", "int8 rows", "int4 offsets order", "fp4"]


def random_product(name, count, outputs, inputs, gated, dtype, device):
    """The packed product, and the plain one that it stands for."""
    packed, exact = zip(
        *(random_packed(name, outputs, inputs, bool(gated), dtype, device) for _ in range(count)), strict=True
    )
    held = {
        field: [getattr(one, field) for one in packed] for field in ("values", "scales", "offsets", "order")
    }
    weight = packed[0]._replace(
        **{field: torch.stack(all) for field, all in held.items() if all[0] is not None}
    )
    bias = torch.randn(count, outputs, device=device).to(dtype)
    return PackedGrouped(weight, bias, gated), Grouped(torch.stack(exact), bias.float(), gated)


def random_pairs(lengths, device):
    rows, lists = sum(lengths), torch.full((2, len(lengths), max(lengths)), 1 << 30, device=device)
    for side in lists:
        for listed, some in zip(side, torch.randperm(rows).split(lengths), strict=True):
            listed[: len(some)] = some
    return Pairs(*lists.int(), torch.tensor(lengths, device=device).int(), rows, rows)


def check_grouped(name, lengths, shape, gated, dtype, device, assert_near):
    product, plain = random_product(name, len(lengths), *shape, gated, dtype, device)
    pairs, coding = random_pairs(lengths, device), product.weight.coding
    x = torch.randn(pairs.rows, shape[1], device=device).to(dtype)
    rounds = coding.rounds and pairs.rows > 2 * len(lengths)
    wanted = grouped_reference(as_rounded(x, None, coding) if rounds else x.float(), plain, pairs)
    assert_near(experts.packed_grouped(x, product, pairs, dtype), wanted)
    if name == "fp8 blocks" and rounds and shape[1] % 128 == 0:  # as dispatch sends it
        codes, scales = in_bytes(x, None, coding)
        for grouped in (experts.packed_grouped, experts.packed_grouped_reference):
            assert_near(grouped(codes, product, pairs, dtype, scales.t()[: len(x)].contiguous()), wanted)


def check_token(name, hidden, inner, ids, dtype, device, assert_near):
    up, plain_up = random_product(name, max(ids) + 1, 2 * inner, hidden, "clamped", dtype, device)
    down, plain_down = random_product(name, max(ids) + 1, hidden, inner, None, dtype, device)
    x, before = torch.randn(2, 1, hidden, device=device).to(dtype)
    routes = Routes(torch.tensor([ids], device=device).int(), torch.rand(1, len(ids), device=device))
    add_token_reference(wanted := before.float().clone(), x.float(), routes, plain_up, plain_down)
    for add_token in (experts.packed_add_token, experts.packed_add_token_reference):
        add_token(found := before.clone(), x, routes, up, down)
        assert_near(found, wanted)


@pytest.mark.parametrize("name", NAMES)
def test_products_are_right_with_idle_and_busy_experts(name, device, assert_near):
    check_grouped(name, [2, 0, 1], (72, 160), None, torch.float16, device, assert_near)
    check_grouped(name, [0, 66], (264, 256), "silu", torch.float16, device, assert_near)
    if "rows" in name or "blocks" in name:
        check_grouped(name, [0, 7], (72, 160), "silu", torch.float16, device, assert_near)


@pytest.mark.parametrize("name", ["fp8 blocks", "int4 offsets order"])
def test_one_token_skips_the_places_that_name_no_expert(name, device, assert_near):
    check_token(name, 96, 48, [2, -1, 0], torch.float32, device, assert_near)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("busiest", [2, 9, 30, 200, 600])
def test_products_are_right_at_deepseeks_shapes(name, busiest, device, assert_near):
    lengths = [busiest, 0, busiest // 2, 1]
    check_grouped(name, [*lengths, busiest], (4096, 7168), "silu", torch.bfloat16, device, assert_near)
    check_grouped(name, lengths, (7168, 2048), None, torch.bfloat16, device, assert_near)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("hidden", "inner"), [(7168, 2048), (2880, 2880), (2048, 768)])
def test_one_token_is_right_at_real_shapes(name, hidden, inner, device, assert_near):
    check_token(name, hidden, inner, [3, 0, 1, 2], torch.bfloat16, device, assert_near)
