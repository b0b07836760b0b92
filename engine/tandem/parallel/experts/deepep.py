"""Dispatch through DeepEP: low-latency mode for small steps, which fits graphs, and normal mode for the rest.

One buffer serves both modes and all layers. Tokens travel in FP8 where the experts can take them so.
"""

import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.layers.expert_weights import Experts
from tandem.parallel.experts.dispatch import Arrived, answer
from tandem.parallel.ranks import Group
from tandem_kernels.routing import Pairs, Routes
from tandem_kernels.suite import Suite

LOW_LATENCY_TOKENS = 128  # of one rank; the buffer takes 8 bytes x this x all slots x the hidden size

# What DeepEP's kernels are compiled for.
NODE_RANKS = 8
RANKS = (2, 4, 8, 16, 32, 64, 128, 144, 160)
HIDDEN_SIZES = (2048, 2560, 4096, 5120, 6144, 7168, 8192)
MOST_CHOSEN = 11


def shape_obstacle(hosts: Sequence[str], hidden: int, chosen: int, dtype: torch.dtype) -> str | None:
    """Why DeepEP cannot serve such a model on ranks with these hosts, if it cannot."""
    if len(hosts) not in RANKS:
        return f"it has no kernel for {len(hosts)} ranks"
    if any(host != hosts[rank - rank % NODE_RANKS] for rank, host in enumerate(hosts)):
        return f"it needs each {NODE_RANKS} neighbouring ranks on one node"
    if dtype != torch.bfloat16 or hidden not in HIDDEN_SIZES or chosen > MOST_CHOSEN:
        return f"it has no kernel for {dtype}, a hidden size of {hidden} and {chosen} experts a token"
    return None


def _rank_obstacle(device: torch.device) -> str | None:
    name = torch.cuda.get_device_name(device)
    if torch.cuda.get_device_capability(device)[0] not in (9, 10) or "pcie" in name.lower():
        return f"it needs NVLink and a Hopper GPU or later, not the {name}"
    others = [other for other in range(torch.cuda.device_count()) if other != device.index]
    if not all(torch.cuda.can_device_access_peer(device, other) for other in others):
        return "the node's GPUs cannot reach each other's memory"
    try:
        import deep_ep  # noqa: F401
    except (ImportError, OSError) as error:
        return f"it cannot be imported ({error})"
    return None


def obstacle(group: Group, device: torch.device, hidden: int, chosen: int, dtype: torch.dtype) -> str | None:
    """Every rank of the group has to ask, and all get the same answer."""
    found: list[Any] = [None] * group.size
    dist.all_gather_object(found, (socket.gethostname(), _rank_obstacle(device)), group.process_group)
    hosts, obstacles = zip(*found, strict=True)
    return next(filter(None, obstacles), None) or shape_obstacle(hosts, hidden, chosen, dtype)


def make_buffer(group: Group, slots: int, hidden: int) -> Any:
    """Every rank of the group has to call it."""
    from deep_ep import Buffer

    if group.size <= NODE_RANKS:  # NVSHMEM would look for a network that one node does not need
        os.environ.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")
        os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
    configs = Buffer.get_dispatch_config(group.size), Buffer.get_combine_config(group.size)
    near = max(config.get_nvl_buffer_size_hint(2 * hidden, group.size) for config in configs)
    far = max(
        *(config.get_rdma_buffer_size_hint(2 * hidden, group.size) for config in configs),
        Buffer.get_low_latency_rdma_size_hint(LOW_LATENCY_TOKENS, hidden, group.size, group.size * slots),
    )
    return Buffer(
        group.process_group,
        near,
        far,
        low_latency_mode=True,
        num_qps_per_rank=max(slots, Buffer.num_sms),
        explicitly_destroy=True,  # never: its destructor would wait for ranks that may be dead
    )


class DeepEP:
    def __init__(self, buffer: Any, group: Group, slots: int, device: torch.device, kernels: Suite) -> None:
        self.graph_tokens = LOW_LATENCY_TOKENS
        self._buffer, self._ranks, self._slots, self._kernels = buffer, group.size, slots, kernels
        # Low-latency mode packs each slot's tokens at the start of its own block, so the lists are fixed.
        rows = slots * group.size * LOW_LATENCY_TOKENS
        self._lists = torch.arange(rows, dtype=torch.int32, device=device).view(slots, -1)

    def add(
        self, residual: Tensor, x: Tensor, routes: Routes, experts: Experts, meanwhile: Callable[[], None]
    ) -> None:
        mode = self._low_latency if len(x) <= LOW_LATENCY_TOKENS else self._normal
        residual.add_(mode(x, routes.ids.long(), routes.shares, experts, meanwhile))

    def _low_latency(
        self, x: Tensor, ids: Tensor, shares: Tensor, experts: Experts, meanwhile: Callable[[], None]
    ) -> Tensor:
        fp8, lists = experts.to_fp8 is not None, self._lists
        got, lengths, handle, _, receive = self._buffer.low_latency_dispatch(
            x, ids, LOW_LATENCY_TOKENS, self._ranks * self._slots, use_fp8=fp8, return_recv_hook=True
        )
        meanwhile()
        receive()
        values, scales = (got[0], got[1].contiguous().flatten(0, 1)) if fp8 else (got, None)
        results = experts(
            values.flatten(0, 1), Pairs(lists, lists, lengths, lists.numel(), ids.numel()), scales
        )
        return self._buffer.low_latency_combine(results.view(values.shape), ids, shares, handle)[0]

    def _normal(
        self, x: Tensor, ids: Tensor, shares: Tensor, experts: Experts, meanwhile: Callable[[], None]
    ) -> Tensor:
        buffer, all_slots = self._buffer, self._ranks * self._slots
        leaving = experts.to_fp8(x) if experts.to_fp8 else x
        by_rank, by_node, by_slot, goes, _ = buffer.get_dispatch_layout(ids, all_slots)
        got, got_ids, got_shares, lengths, handle, arrival = buffer.dispatch(
            leaving,
            num_tokens_per_rank=by_rank,
            num_tokens_per_rdma_rank=by_node,
            is_token_in_rank=goes,
            num_tokens_per_expert=by_slot,
            topk_idx=ids,
            topk_weights=shares,
            async_finish=True,
        )
        meanwhile()
        arrival.current_stream_wait()
        values, scales = got if experts.to_fp8 else (got, None)
        arrived = Arrived(values, scales, Routes(got_ids, got_shares), 0, sum(lengths), sum(lengths))
        result = buffer.combine(answer(arrived, experts, self._slots, x.dtype, self._kernels), handle)[0]
        if self._ranks > NODE_RANKS:
            # Between nodes it has written where low-latency mode needs zeros, and a graph may replay next.
            buffer.clean_low_latency_buffer(LOW_LATENCY_TOKENS, x.shape[1], all_slots)
        return result
