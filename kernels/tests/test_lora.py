import numpy as np
import pytest
import torch

from tandem_kernels.activation import gate_reference
from tandem_kernels.lora import (
    BLOCK,
    NARROW_TOKENS,
    Factors,
    Tiles,
    cut_tiles,
    expand,
    expand_reference,
    shrink,
    shrink_reference,
    tile_tokens,
)


def operands(slot_of, used, sizes, inputs, gated, dtype, device):
    """Blocks that are not in use hold NaN, as a slot that was never filled may."""
    slots, blocks, outputs = len(used), max(used), sum(sizes)
    a = torch.randn(slots, blocks, len(sizes), BLOCK, inputs, device=device) * inputs**-0.5
    b = torch.randn(slots, blocks, outputs, BLOCK, device=device) / 4
    for slot, count in enumerate(used):
        a[slot, count:] = b[slot, count:] = torch.nan
    matrix = torch.arange(outputs) % 2 if gated else torch.repeat_interleave(torch.tensor(sizes))
    used = torch.tensor([used, used], dtype=torch.int32, device=device).T.contiguous()[:, 1]
    factors = Factors(a.to(dtype), b.to(dtype), used, matrix.to(device, torch.int8))
    tiles = Tiles(*(torch.from_numpy(part).to(device) for part in cut_tiles(slot_of, slots)))
    x, y = (torch.randn(len(slot_of), width, device=device).to(dtype) for width in (inputs, outputs))
    return x, y, factors, tiles


def exactly(x, y, factors, slot_of, gated):
    exact = y.double()
    for slot, blocks in enumerate(factors.used.tolist()):
        rows = torch.from_numpy(slot_of == slot).to(x.device)
        for number in range(factors.a.shape[2] if blocks else 0):
            a = factors.a[slot, :blocks, number].flatten(0, 1).double()
            b = factors.b[slot, :blocks].transpose(0, 1).flatten(1).double()
            exact[rows] += x[rows].double() @ a.T @ b.T * (factors.matrix == number)
    return gate_reference(exact, gated) if gated else exact


def mixture(tokens, slots):
    return np.random.default_rng(tokens).integers(-1, slots, tokens).astype(np.int32)


@pytest.mark.parametrize(
    ("tokens", "sizes", "inputs", "gated"),
    [
        (9, (200, 40, 40), 300, None),
        (70, (300, 300), 48, "silu"),
        (270, (40,), 136, None),
        (NARROW_TOKENS + 3, (24,), 40, None),
    ],
)
def test_each_token_gets_its_own_adapter(tokens, sizes, inputs, gated, dtype, device, assert_near):
    slot_of = mixture(tokens, 3)
    x, y, factors, tiles = operands(slot_of, [1, 2, 0], sizes, inputs, gated, dtype, device)
    exact = exactly(x, y, factors, slot_of, gated)
    for first, second in [(shrink, expand), (shrink_reference, expand_reference)]:
        assert_near(second(y.clone(), first(x, factors, tiles), factors, tiles, gated), exact)


@pytest.mark.parametrize("slots", [1, 5, 300])
@pytest.mark.parametrize("tokens", [1, 2, 17, 256, NARROW_TOKENS, NARROW_TOKENS + 1])
def test_tiles_cover_each_token_once_and_mix_no_slots(tokens, slots):
    slot_of = mixture(tokens, slots)
    order, table = cut_tiles(slot_of, slots)
    covered = [(token, slot) for slot, first, count in table for token in order[first : first + count]]
    assert sorted(covered) == list(enumerate(slot_of)) and table[:, 2].max() <= tile_tokens(tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 512, 4096])
@pytest.mark.parametrize(
    ("sizes", "inputs", "gated"),
    [((4096, 1024, 1024), 4096, None), ((12288, 12288), 4096, "silu"), ((4096,), 12288, None)],
)
def test_a_graph_at_real_sizes_follows_the_plan(tokens, sizes, inputs, gated, device, assert_near):
    none = np.full(tokens, -1, np.int32)
    x, y, factors, tiles = operands(none, [1] * 31 + [2], sizes, inputs, gated, torch.bfloat16, device)

    def run():
        return expand(y.clone(), shrink(x, factors, tiles), factors, tiles, gated)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    slot_of = mixture(tokens, 32)
    for target, part in zip(tiles, cut_tiles(slot_of, 32), strict=True):
        target.copy_(torch.from_numpy(part))
    graph.replay()
    assert_near(out, exactly(x, y, factors, slot_of, gated))
