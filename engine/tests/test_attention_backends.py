"""Work lists cover what they should, and each backend agrees with plain attention."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.layers.attention import HeadShape
from tandem.layers.backends import triton as triton_backend
from tandem.layers.backends.base import Entries
from tandem.layers.backends.flashinfer import FlashInferBackend, kind_of
from tandem.layers.backends.plain import PlainBackend
from tandem.layers.backends.sharing import shared_prefixes
from tandem.layers.backends.triton import TritonBackend
from tandem.layers.backends.worklist import Machine, make_worklist
from tandem.runner.state import DeviceState
from tandem_kernels import attention
from tandem_kernels.attention import Softmax
from tandem_kernels.cache import fp8_rows, is_fp8, write_slots
from tandem_kernels.suite import TRITON


def lay_out(requests, page_size):
    """requests: (path, own computed tokens, count). A path is a list of (name, length) of shared segments."""
    requests = sorted(requests, key=lambda request: -request[2])
    ids, tables, starts = {}, [], []
    for row, (path, own, count) in enumerate(requests):
        owners = [
            tuple(path[: i + 1]) for i, (_, length) in enumerate(path) for _ in range(length // page_size)
        ]
        starts.append(len(owners) * page_size + own)
        owners += [row] * -(-(own + count) // page_size)
        tables.append([ids.setdefault((owner, i), len(ids)) for i, owner in enumerate(owners)])
    pages = np.zeros((len(requests), max(map(len, tables))), np.int32)
    shuffled = np.random.default_rng(0).permutation(len(ids))
    for row, table in enumerate(tables):
        pages[row, : len(table)] = shuffled[table]
    counts = np.array([count for *_, count in requests], np.int32)
    columns = (np.arange(len(requests)), starts, counts, counts.cumsum() - counts)
    return Entries(*np.array(columns, np.int32)), pages


SEGMENT = st.tuples(st.sampled_from("ab"), st.sampled_from([80, 1024, 4200]))
REQUEST = st.tuples(
    st.lists(SEGMENT, max_size=3), st.integers(0, 700), st.sampled_from([1, 1, 1, 3, 9, 33, 70])
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(REQUEST, min_size=1, max_size=24), st.sampled_from([16, 64]), st.booleans())
def test_every_visible_key_is_read_once_and_from_the_tokens_own_pages(requests, page_size, cut):
    entries, pages = lay_out(requests, page_size)
    tokens = int(entries.counts.sum())
    groups = shared_prefixes(pages, entries.rows, entries.starts, page_size, 64)
    work = make_worklist(entries, groups, tokens + 3, Machine(4, 32, 8, 132, 264, tokens), cut)

    members = np.concatenate([np.arange(tokens), work.members])
    rows = np.repeat(entries.rows, entries.counts)
    positions = np.arange(tokens) + np.repeat(entries.starts - entries.firsts, entries.counts)
    ranges = [[] for _ in range(tokens)]
    for items, most in ((work.thin, 4), (work.wide, 32)):
        for row, member, count, start, end, part in items.tolist():
            assert 0 < count <= most
            assert start % 64 == 0
            held = slice(start // page_size, -(-end // page_size))
            for token in members[member : member + count]:
                assert (pages[row, held] == pages[rows[token], held]).all()
                ranges[token].append((part, start, end))
    for token, found in enumerate(ranges):
        parts, starts, ends = zip(*sorted(found), strict=True)
        assert parts == tuple(range(len(found)))
        assert starts == (0, *ends[:-1])
        assert ends[-1] > positions[token]
        assert work.parts[token + 1] - work.parts[token] == (len(found) if len(found) > 1 else 0)
    assert work.parts[-1] == work.parts[tokens]


def test_many_and_nested_prefixes_are_each_found_once():
    system, tools, other = ("a", 2048), ("b", 1024), ("c", 4096)
    paths = [[system, tools]] * 5 + [[system]] * 3 + [[other]] * 2 + [[]] * 4
    entries, pages = lay_out([(path, 300, 1) for path in paths], 16)
    groups = shared_prefixes(pages, entries.rows, entries.starts, 16, 64)
    assert sorted((sorted(group.members), group.start, group.end) for group in groups) == [
        ([0, 1, 2, 3, 4], 2048, 3072),
        ([0, 1, 2, 3, 4, 5, 6, 7], 0, 2048),
        ([8, 9], 0, 4096),
    ]


def test_a_prefix_too_short_to_pay_makes_no_group():
    entries, pages = lay_out([([("a", 512)], 3000, 1)] * 4, 16)
    assert shared_prefixes(pages, entries.rows, entries.starts, 16, 64) == []


SOFTMAX = Softmax(0.11)


class Bench:
    """A step's worth of random queries and pages. All that no request may read is NaN."""

    def __init__(self, requests, shape, page_size, dtype, device, layers=2):
        self.entries, self.pages = entries, pages = lay_out(requests, page_size)
        self.tokens = tokens = int(entries.counts.sum())
        self.state = state = DeviceState(
            len(pages), pages.shape[1] * page_size, page_size, tokens, 1, device, TRITON
        )
        state.rows.pages[:] = torch.from_numpy(pages)
        positions = np.arange(tokens) + np.repeat(entries.starts - entries.firsts, entries.counts)
        state.inputs.positions[:tokens] = torch.from_numpy(positions)
        page_shape = (2, shape.kv_heads, page_size, shape.head_dim)
        self.cache = torch.empty(pages.max() + 1, layers, *page_shape, dtype=dtype, device=device)[:, -1]
        self.cache.copy_(torch.randn(self.cache.shape, device=device))
        for row, end in enumerate(entries.starts + entries.counts):
            self.cache[pages[row, (end - 1) // page_size], :, :, (end - 1) % page_size + 1 :] = torch.nan
        qkv = torch.randn(tokens, shape.heads + 2 * shape.kv_heads, shape.head_dim, device=device) * 2
        self.q = qkv.to(dtype)[:, : shape.heads]
        self.triton = TritonBackend(shape, page_size, state.rows, state.inputs, state.words)

    def attend(self, backend, softmax=SOFTMAX):
        attend = backend.plan(self.entries, self.pages, self.tokens, self.state.write)
        self.state.write(self.state.last, np.zeros(1, np.int32))
        self.state.flush()
        return attend(self.q, self.cache, softmax)

    def exact(self, softmax=SOFTMAX):
        attend = PlainBackend(self.state.rows.pages).plan(self.entries, self.pages, self.tokens, None)
        return attend(self.q.float(), self.cache if is_fp8(self.cache) else self.cache.float(), softmax)


OUTER, INNER = ("a", 640), ("b", 1088)
MIXED = [([], 0, 1), ([], 700, 1), ([], 0, 90), ([], 530, 45), ([OUTER], 3, 2), ([OUTER], 40, 11)]
MIXED += [([OUTER, INNER], own, 1) for own in (0, 5, 64, 100, 17, 30)]


@pytest.mark.parametrize(
    ("shape", "page_size", "softmax"),
    [(HeadShape(8, 2, 32), 64, SOFTMAX), (HeadShape(3, 1, 24), 16, Softmax(0.3, 150, 4.0))],
)
def test_triton_attention_equals_plain_attention(shape, page_size, softmax, dtype, device, assert_near):
    bench = Bench(MIXED, shape, page_size, dtype, device)
    assert len(shared_prefixes(bench.pages, bench.entries.rows, bench.entries.starts, page_size, 64)) == 2
    assert_near(bench.attend(bench.triton, softmax), bench.exact(softmax))


@pytest.mark.parametrize(("page_size", "converts"), [(64, True), (16, False)])
def test_triton_attention_reads_an_fp8_cache(page_size, converts, device, assert_near, monkeypatch):
    monkeypatch.setattr(attention, "has_fp8", lambda _: converts)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    bench = Bench(MIXED[:6], HeadShape(4, 2, 32), page_size, dtype, device)
    values = bench.cache.permute(0, 3, 1, 2, 4).flatten(0, 1).nan_to_num(3e4)
    values = values * 2 ** torch.randint(-3, 1, values.shape[:3], device=device).to(dtype)[..., None]
    shape = len(bench.cache), 2, 2, fp8_rows(page_size, 32), 32
    bench.cache = torch.zeros(shape, dtype=torch.uint8, device=device)
    write_slots(bench.cache, torch.arange(len(values), device=device), values)
    assert_near(bench.attend(bench.triton), bench.exact())


@pytest.mark.parametrize("softmax", [Softmax(0.3), Softmax(0.3, 200, chunked=True)], ids=["whole", "chunked"])
def test_a_sink_counts_once_however_a_tokens_keys_are_cut(softmax, device, assert_near):
    bench = Bench(MIXED, HeadShape(4, 1, 16), 64, torch.float32, device)
    softmax = softmax._replace(sinks=torch.tensor([-3.0, 0.0, 6.0, 11.0], device=device))
    assert_near(bench.attend(bench.triton, softmax), bench.exact(softmax))


class StandIn:
    """FlashInfer's paged wrapper as its documentation has it, to check our plans where there is no GPU."""

    def __init__(self, workspace, layout, backend):
        assert layout == "HND"

    def plan(self, firsts, bounds, pages, in_last_page, heads, kv_heads, dim, page_size, **options):
        tables = pages.tensor_split(bounds[1:-1].long())
        self.requests = list(zip(firsts[:-1], firsts[1:], tables, in_last_page - page_size, strict=True))
        self.left, self.cap = options["window_left"], options["logits_soft_cap"]

    def run(self, q, cache, out, q_scale, return_lse, enable_pdl):
        lse = q.new_empty(q.shape[:2])
        for first, end, table, unused in self.requests:
            k, v = cache[table].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, 0, : int(unused) or None]
            scores = q[first:end] @ k.t() * q_scale * q.shape[2] ** -0.5
            scores = self.cap * torch.tanh(scores / self.cap) if self.cap else scores
            behind = torch.arange(len(k) - (end - first), len(k))[:, None, None] - torch.arange(len(k))
            scores = scores.masked_fill((behind < 0) | ((behind > self.left) & (self.left >= 0)), -torch.inf)
            out[first:end], lse[first:end] = scores.softmax(2) @ v, scores.logsumexp(2) / np.log(2)
        return (out, lse) if return_lse else out


def test_flashinfer_is_given_a_plan_for_each_kind_of_layer(monkeypatch, assert_near):
    monkeypatch.setitem(
        sys.modules, "flashinfer", SimpleNamespace(BatchPrefillWithPagedKVCacheWrapper=StandIn)
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "Event", Mock)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda words: words)
    shape, cpu, sinks = HeadShape(2, 1, 16), torch.device("cpu"), torch.tensor([1.0, 7.0])
    softmaxes = [
        SOFTMAX,
        Softmax(0.3, 50, 4.0),
        Softmax(0.3, 128, chunked=True),
        Softmax(0.3, 50, sinks=sinks),
    ]
    torch.manual_seed(0)
    requests = [([], 100, 2100), ([], 256, 128), ([], 70, 1)]
    bench = Bench(requests, shape, 64, torch.float32, cpu)
    kinds = {kind_of(softmax, 4096) for softmax in softmaxes}
    backend = FlashInferBackend(
        PlainBackend(bench.state.rows.pages), shape, 64, torch.float32, cpu, kinds, 4096
    )
    attend = backend.plan(bench.entries, bench.pages, bench.tokens, None)
    assert attend.__module__ == FlashInferBackend.__module__
    for softmax in softmaxes:
        assert_near(attend(bench.q, bench.cache, softmax), bench.exact(softmax))


def test_a_step_with_too_many_partial_results_is_planned_more_plainly(device, assert_near, monkeypatch):
    monkeypatch.setattr(triton_backend, "MOST_PARTS", 8)
    bench = Bench(MIXED, HeadShape(4, 1, 16), 64, torch.float32, device)
    assert_near(bench.attend(bench.triton), bench.exact())


REAL = {
    "one stream": [([], 9000, 1)],
    "decodes": [([], 13 * i, 1) for i in range(100)],
    "agents": [([(i % 2, 4096)], 7 * i, 1 if i > 3 else 20 * i + 9) for i in range(80)],
    "prompts": [([], 0, 2100), ([], 3001, 700), ([], 50, 100), *MIXED],
}


@pytest.mark.gpu
@pytest.mark.parametrize("step", REAL)
def test_triton_attention_at_a_real_models_shape_in_a_pool_past_32_bit_offsets(step, device, assert_near):
    layers = 2**31 // (2 * 8 * 64 * 128) // int(lay_out(REAL[step], 64)[1].max()) * 2
    bench = Bench(REAL[step], HeadShape(32, 8, 128), 64, torch.bfloat16, device, layers)
    assert_near(bench.attend(bench.triton), bench.exact())


@pytest.mark.gpu
def test_flashinfer_attention_equals_plain_attention(device, assert_near):
    shape = HeadShape(32, 8, 128)
    layers = 2**31 // (2 * 8 * 64 * 128) // int(lay_out(REAL["prompts"], 64)[1].max()) * 2
    bench = Bench(REAL["prompts"], shape, 64, torch.bfloat16, device, layers)
    backend = FlashInferBackend(bench.triton, shape, 64, torch.bfloat16, device)
    assert backend.plan(bench.entries, bench.pages, bench.tokens, lambda *_: None) not in backend.replayable
    assert_near(bench.attend(backend), bench.exact())


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["triton", "flashinfer"])
@pytest.mark.parametrize(
    ("shape", "softmax", "sinks"),
    [
        (HeadShape(64, 8, 64), Softmax(0.125, 128), True),
        (HeadShape(64, 8, 64), Softmax(0.125), True),
        (HeadShape(40, 8, 128), Softmax(0.09, 1024, chunked=True), False),
        (HeadShape(32, 16, 128), Softmax(0.08, 1024, 5.0), False),
    ],
    ids=["gpt-oss window", "gpt-oss whole", "llama 4", "gemma 2"],
)
def test_windows_sinks_and_caps_at_real_shapes(attention, shape, softmax, sinks, device, assert_near):
    bench = Bench(REAL["prompts"], shape, 64, torch.bfloat16, device)
    if sinks:
        softmax = softmax._replace(sinks=torch.linspace(-2, 12, shape.heads, device=device).bfloat16())
    backend = bench.triton
    if attention == "flashinfer":
        backend = FlashInferBackend(backend, shape, 64, torch.bfloat16, device, [kind_of(softmax, 1 << 31)])
    assert_near(bench.attend(backend, softmax), bench.exact(softmax))
