"""A mixture of each family alone, on one rank or on several real ones."""

import os
import re
import zlib
from types import SimpleNamespace

import torch
import torch.distributed as dist

from rank_processes import forks, run_node
from tandem.layers.formats.methods import read_method
from tandem.layers.formats.plain import Format
from tandem.layers.formats.quantized import Quantized
from tandem.layers.parts import Parts
from tandem.models import mixtures
from tandem.parallel.experts import rebalance
from tandem.weights.checkpoint import fill
from tandem_kernels.suite import TORCH, TRITON

CPU = torch.device("cpu")
FAMILIES = ["qwen", "granite", "deepseek", "llama4", "gpt_oss"]


def config_of(family, count, hidden, inner):
    return SimpleNamespace(
        model_type="deepseek_v3",
        hidden_size=hidden,
        hidden_act="silu",
        num_experts_per_tok=1 if family == "llama4" else 2,
        **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], count),
        **dict.fromkeys(
            ["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], inner
        ),
        mlp_only_layers=[],
        decoder_sparse_step=1,
        norm_topk_prob=True,
        moe_layers=[0],
        first_k_dense_replace=0,
        n_shared_experts=2,
        n_group=1,
        topk_group=1,
        residual_multiplier=0.6,
        routed_scaling_factor=2.5,
    )


def checkpoint_of(family, count, hidden, inner):
    """Expert 1 gets no token whose first value is large, and expert 0 all."""

    def block(at, width):
        up = {f"{at}.{name}_proj.weight": (width, hidden) for name in ("gate", "up")}
        return up | {f"{at}.down_proj.weight": (hidden, width)}

    def stack(at):
        return {f"{at}.gate_up_proj": (count, hidden, 2 * inner), f"{at}.down_proj": (count, inner, hidden)}

    each = {k: v for expert in range(count) for k, v in block(f"mlp.experts.{expert}", inner).items()}
    router, shapes = {
        "qwen": ("mlp.gate", each | block("mlp.shared_expert", inner)),
        "deepseek": ("mlp.gate", each | block("mlp.shared_experts", 2 * inner)),
        "granite": ("block_sparse_moe.router.layer", {}),
        "llama4": (
            "feed_forward.router",
            stack("feed_forward.experts") | block("feed_forward.shared_expert", inner),
        ),
        "gpt_oss": ("mlp.router", stack("mlp.experts")),
    }[family]
    shapes |= {
        f"{router}.weight": (count, hidden),
        f"{router}.bias": (count,),
        f"{router}.e_score_correction_bias": (count,),
        "mlp.shared_expert_gate.weight": (1, hidden),
        "mlp.experts.gate_up_proj_bias": (count, 2 * inner),
        "mlp.experts.down_proj_bias": (count, hidden),
    }
    if family == "granite":
        shapes["block_sparse_moe.input_linear.weight"] = (count, 2 * inner, hidden)
        shapes["block_sparse_moe.output_linear.weight"] = (count, hidden, inner)
    stored = {f"x.{name}": seeded(name, *shape) * hidden**-0.5 for name, shape in shapes.items()}
    stored[f"x.{router}.weight"][:2, 0] = torch.tensor([0.4, -9])
    return stored | {"norm.weight": 1 + seeded("norm", hidden) / 10}


def seeded(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def _in_fp8_blocks(stored):
    """Quantises the routed experts in place, as DeepSeek publishes them, and returns their format."""
    for name in [name for name in stored if re.search(r"experts\.\d", name)]:
        blocks = stored[name].unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        stored[name] = (blocks / scales).to(torch.float8_e4m3fn).view_as(stored[name])
        stored[f"{name}_scale_inv"] = scales[:, 0, :, 0]
    method, scheme_of = read_method({"quant_method": "fp8", "weight_block_size": [128, 128]}, stored)
    return Quantized(method, "", scheme_of)


def build(family, ranks=None, count=7, hidden=32, inner=10, redundant=0, device=CPU, format=None, fp8=False):
    stored = checkpoint_of(family, count, hidden, inner)
    if fp8:
        format = _in_fp8_blocks(stored)
    cuda = device.type == "cuda"
    dtype, kernels = (torch.bfloat16, TRITON) if cuda else (torch.float32, TORCH)
    parts, sizes = Parts(device, dtype, kernels, format or Format(), ranks, redundant), (count, hidden, inner)
    getattr(mixtures, family)(config_of(family, *sizes), "x", 0, parts.norm("norm", hidden, 1e-6), parts)
    fill(parts.targets, stored, lambda _: None, parts.readers)
    return parts


def step(parts, tokens, real):
    """The real tokens' rows after the mixture. `real` gives their number, and seeds them with `tokens`."""
    x = seeded(f"{tokens} {real}", tokens, parts.mixtures[0].shares.hidden).to(parts.device, parts.dtype)
    x[:, 0], x[real:] = 6, torch.nan
    before = x.float().clone()
    parts.padding = torch.arange(tokens, dtype=torch.int32, device=parts.device)
    parts.padding[real:] = -1
    parts.mixtures[0].add_to(x)
    return (x - before)[:real]


def run_eager_node(*arguments):
    """A node that rebalances every few steps."""
    rebalance.PERIOD, rebalance.LAG = 4, 1
    run_node(*arguments)


def run_ranks(work, size, folder):
    """Calls `work(rank)` in `size` processes. If one raises, all end, and so does this."""
    torch.multiprocessing.start_processes(
        _rank, (work, size, folder), size, start_method=forks.get_start_method()
    )


def _rank(rank, work, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    work(rank)
    dist.barrier()
    os._exit(0)  # taking groups down in order is not what is tested


class Fp8Tokens(Format):
    """Plain experts that take their tokens in FP8, in groups of 16, and round those that come otherwise."""

    def experts(self, parts, shares):
        self._plain = super().experts(parts, shares)
        return self

    def to_fp8(self, x):
        scales = x.unflatten(-1, (-1, 16)).abs().amax(-1).clamp(min=1e-4) / 448
        return (x / scales.repeat_interleave(16, -1)).to(torch.float8_e4m3fn), scales

    def __call__(self, x, pairs, scales=None):
        self.got_fp8 = scales is not None
        x, scales = (x, scales) if self.got_fp8 else self.to_fp8(x)
        return self._plain(x.float() * scales.repeat_interleave(16, 1), pairs)


class CpuBuffer:
    """DeepEP's `Buffer`, as its documentation has it, over gloo. Nothing arrives before it is waited for."""

    def __init__(self, group, slots):
        self._group, self._slots, self._first = group, slots, group.index * slots

    def _gather(self, value):
        every = [None] * self._group.size
        dist.all_gather_object(every, value, self._group.process_group)
        return every

    def _arrive(self, x, fp8):
        final = Fp8Tokens().to_fp8(x) if fp8 else (x,)
        early = tuple(torch.zeros_like(part) for part in final)
        return early if fp8 else early[0], lambda: [a.copy_(b) for a, b in zip(early, final, strict=True)]

    def low_latency_dispatch(self, x, topk_idx, most, num_experts, use_fp8, return_recv_hook):
        assert (topk_idx.dtype, num_experts) == (torch.int64, self._slots * self._group.size)
        got = torch.full((self._slots, most * self._group.size, x.shape[1]), torch.nan)
        counts, handle = torch.zeros(self._slots, dtype=torch.int32), {}
        for rank, (rows, ids) in enumerate(self._gather((x.clone(), topk_idx))):
            for slot in range(self._slots):
                for token, place in (ids == self._first + slot).nonzero().tolist():
                    got[slot, counts[slot]], handle[rank, token, place] = (
                        rows[token],
                        (slot, int(counts[slot])),
                    )
                    counts[slot] += 1
        got, hook = self._arrive(got, use_fp8)
        return got, counts, handle, None, hook

    def low_latency_combine(self, x, topk_idx, topk_weights, handle):
        out = torch.zeros(len(topk_idx), x.shape[2])
        for results in self._gather({pair: x[at].tolist() for pair, at in handle.items()}):
            for (rank, token, place), row in results.items():
                if rank == self._group.index:
                    out[token] += topk_weights[token, place] * torch.tensor(row)
        return out, None, None

    def get_dispatch_layout(self, topk_idx, num_experts):
        return None, None, None, None, None

    def dispatch(self, x, *, topk_idx, topk_weights, **_):
        fp8 = isinstance(x, tuple)
        x = x[0].float() * x[1].repeat_interleave(16, 1) if fp8 else x.clone()
        rows, ids, shares = map(
            torch.cat, zip(*self._gather((x, topk_idx, topk_weights.clone())), strict=True)
        )
        own = ids // self._slots == self._group.index
        ids, handle = (ids - self._first).where(own, -1), own.any(1)
        got, hook = self._arrive(rows[handle], fp8)
        counts = ids[own].bincount(minlength=self._slots).tolist()
        return got, ids[handle], shares[handle], counts, handle, SimpleNamespace(current_stream_wait=hook)

    def combine(self, x, handle):
        out = torch.zeros(len(handle), x.shape[1]).index_put_((handle,), x)
        return self._group.sum_(out).chunk(self._group.size)[self._group.index], None, None
