"""Each form of latent attention, on each backend, equals attention on written-out keys and values."""

import importlib.machinery
import logging
import sys
import types

import numpy as np
import pytest
import torch

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.backends.choose import choose_backend
from tandem.layers.latent import LatentAttention, LatentShape
from tandem.layers.parts import Parts
from tandem.runner.state import DeviceState
from tandem_kernels.latent_store import store_latent, store_latent_reference
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary
from tandem_kernels.suite import TRITON
from test_attention_backends import REAL, lay_out

V3 = LatentShape(128, 512, 128, 64, 128)
SMALL = LatentShape(6, 40, 16, 8, 12)


class Step:
    """A step's worth of random queries and pages. All that no request may read is NaN."""

    def __init__(self, requests, shape, page_size, dtype, device, layers=2):
        self.entries, self.pages = entries, pages = lay_out(requests, page_size)
        self.tokens = tokens = int(entries.counts.sum())
        self.shape, self.page_size, self.parts = shape, page_size, Parts(device, dtype, TRITON)
        self.state = DeviceState(len(pages), pages.shape[1] * page_size, page_size, tokens, 1, device, TRITON)
        self.state.rows.pages[:] = torch.from_numpy(pages)
        positions = np.arange(tokens) + np.repeat(entries.starts - entries.firsts, entries.counts)
        self.state.inputs.positions[:tokens] = torch.from_numpy(positions)

        scale = (shape.plain + shape.turned) ** -0.5
        self.expansion = LatentAttention(self.parts, "kv", shape, None, None, scale)._expansion
        self.expansion.weight.normal_(std=shape.rank**-0.5)
        page_shape = (1, 1, page_size, shape.rank + shape.turned)
        self.cache = torch.empty(pages.max() + 1, layers, *page_shape, dtype=dtype, device=device)[:, -1]
        self.cache.copy_(torch.randn(self.cache.shape, device=device))
        for row, end in enumerate(entries.starts + entries.counts):
            self.cache[pages[row, (end - 1) // page_size], :, :, (end - 1) % page_size + 1 :] = torch.nan
        self.q = (torch.randn(tokens, shape.heads, shape.plain + shape.turned, device=device) * 1.5).to(dtype)

    def backend(self, attention):
        settings = EngineSettings(attention=attention)
        return choose_backend(self.parts, self.state, self.page_size, settings, lambda _: None)

    def plan(self, backend):
        attend = backend.plan(self.entries, self.pages, self.tokens, self.state.write)
        self.state.write(self.state.last, np.zeros(1, np.int32))
        self.state.flush()
        return attend

    def run(self, attend):
        return attend(self.q, self.cache, self.expansion)

    def exact(self):
        (_, rank, plain, *_), results = self.shape, []
        for row, start, count, first in zip(*self.entries, strict=True):
            latents = self.cache[self.state.rows.pages[row]].flatten(0, 3)[: start + count].float()
            ahead = torch.ones(count, start + count, dtype=torch.bool, device=latents.device).triu(start + 1)
            heads = []
            for q, weight in zip(self.q[first : first + count].unbind(1), self.expansion.weight, strict=True):
                both = latents[:, :rank] @ weight.float().t()
                scores = q.float() @ torch.cat([both[:, :plain], latents[:, rank:]], dim=1).t()
                weights = (scores * self.expansion.softmax.scale).masked_fill(ahead, -torch.inf).softmax(1)
                heads.append(weights @ both[:, plain:])
            results.append(torch.stack(heads, dim=1))
        return torch.cat(results)


SHARED = [([("a", 704)], own, 1) for own in (0, 5, 64, 17, 30, 2, 9)]
MIXED = [([], 0, 1), ([], 900, 1), ([], 0, 50), ([], 330, 45), ([], 70, 11), *SHARED]


@pytest.mark.parametrize("attention", ["torch", "triton"])
def test_a_mixed_step_equals_written_out_attention(attention, dtype, device, assert_near):
    step = Step(MIXED, SMALL, 16 if dtype == torch.float32 else 64, dtype, device)
    backend = step.backend(attention)
    backend.long_chunk = 40  # the chunk after 330 tokens takes three pieces
    assert_near(step.run(step.plan(backend)), step.exact())


def test_decodes_with_more_heads_than_a_program_takes_can_be_replayed(device, assert_near):
    step = Step([([], 300, 1), ([], 20, 2)], SMALL._replace(heads=72), 64, torch.float32, device)
    backend = step.backend("triton")
    attend = step.plan(backend)
    assert attend in backend.replayable
    assert_near(step.run(attend), step.exact())


@pytest.mark.parametrize(("shape", "neighbours"), [(V3, True), (SMALL._replace(turned=12), False)])
def test_queries_turn_and_only_real_latents_reach_the_cache(shape, neighbours, dtype, device, assert_near):
    heads, rank, plain, turned, _ = shape
    q, latent, pool, weight = (
        torch.randn(size, device=device).to(dtype)
        for size in ((4, heads, plain + turned), (4, rank + turned), (4, 3, 1, 1, 16, rank + turned), (rank,))
    )
    turn = torch.rand(50, turned // 2, device=device) * 6.3
    positions, slots = torch.tensor([[0, 49, 7, 8], [63, 0, -1, 18]], dtype=torch.int32, device=device)
    rest = Rotary(torch.cat([turn.cos(), turn.sin()], 1), neighbours), positions, slots, Norm(weight, 1e-6)
    exact_q, exact_pool = q.double(), pool.double()

    store_latent_reference(exact_q, latent.double(), exact_pool[:, 1], *rest)
    store_latent(q, latent, pool[:, 1], *rest)

    assert_near(q, exact_q)
    assert_near(pool, exact_pool)


def fails_to_build(*args, **options):
    raise RuntimeError("Ninja build failed\nand pages of output")


def gives_zeros(q, k, v, **options):
    return q.new_zeros(*q.shape[:2], v.shape[2]), q.new_zeros(q.shape[:2])


@pytest.mark.parametrize(
    ("call", "cause"), [(fails_to_build, "Ninja build failed"), (gives_zeros, "wrong results")]
)
def test_triton_serves_where_flashinfer_fails(call, cause, device, monkeypatch, caplog, assert_near):
    broken = types.ModuleType("flashinfer")
    broken.__spec__, broken.single_prefill_with_kv_cache = (
        importlib.machinery.ModuleSpec("flashinfer", None),
        call,
    )
    monkeypatch.setitem(sys.modules, "flashinfer", broken)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    step = Step([([], 30, 20)], V3._replace(heads=2, rank=32), 64, torch.float16, device)

    with caplog.at_level(logging.WARNING):
        backend = step.backend("auto")
    backend.long_chunk = 20

    assert "Triton attention serves in place of FlashInfer" in caplog.text
    assert cause in caplog.text
    assert_near(step.run(step.plan(backend)), step.exact())
    with pytest.raises(SetupError, match=cause):
        step.backend("flashinfer")


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [128, 16])
@pytest.mark.parametrize(
    ("name", "attention"), [*((name, "triton") for name in REAL), ("prompts", "flashinfer")]
)
def test_deepseek_v3s_shape_in_a_pool_past_32_bit_offsets(name, attention, heads, device, assert_near):
    layers = 2**31 // (64 * 576) // int(lay_out(REAL[name], 64)[1].max()) * 2
    step = Step(REAL[name], V3._replace(heads=heads), 64, torch.bfloat16, device, layers)
    backend = step.backend(attention)
    attend, exact = step.plan(backend), step.exact()
    assert_near(step.run(attend), exact)
    assert (attend in backend.replayable) == (name != "prompts")
    if attend in backend.replayable:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step.run(attend)
        graph.replay()
        assert_near(out, exact)
