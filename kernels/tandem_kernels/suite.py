"""The kernels that a model runs on, chosen once at load time: Triton's, or their plain-torch references."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tandem_kernels import (
    drafts,
    experts,
    latent_store,
    lora,
    masks,
    matmul,
    norm,
    rope,
    routing,
    rows,
    sampling,
)
from tandem_kernels.quantized import experts as packed_experts
from tandem_kernels.quantized import matmul as packed_matmul


class Suite(NamedTuple):
    matmul: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    route: Callable[..., routing.Routed]
    file_pairs: Callable[..., tuple[routing.Pairs, Tensor]]
    grouped: Callable[..., Tensor]
    combine: Callable[..., None]
    add_token: Callable[..., None]
    packed_matmul: Callable[..., Tensor]
    packed_grouped: Callable[..., Tensor]
    packed_add_token: Callable[..., None]
    rope_and_store: Callable[..., None]
    store_latent: Callable[..., None]
    write_runs: Callable[..., None]
    gather_inputs: Callable[..., None]
    sample: Callable[..., None]
    apply_masks: Callable[..., None]
    repeat_drafts: Callable[..., None]
    judge_drafts: Callable[..., None]
    judge_leaves: Callable[..., None]
    lora_shrink: Callable[..., Tensor]
    lora_expand: Callable[..., Tensor]


TRITON = Suite(
    matmul.matmul,
    norm.rms_norm,
    routing.route,
    routing.file_pairs,
    experts.grouped,
    experts.combine,
    experts.add_token,
    packed_matmul.packed_matmul,
    packed_experts.packed_grouped,
    packed_experts.packed_add_token,
    rope.rope_and_store,
    latent_store.store_latent,
    rows.write_runs,
    rows.gather_inputs,
    sampling.sample,
    masks.apply_masks,
    drafts.repeat,
    drafts.judge,
    drafts.judge_leaves,
    lora.shrink,
    lora.expand,
)
TORCH = Suite(
    matmul.matmul_reference,
    norm.rms_norm_reference,
    routing.route_reference,
    routing.file_pairs_reference,
    experts.grouped_reference,
    experts.combine_reference,
    experts.add_token_reference,
    packed_matmul.packed_matmul_reference,
    packed_experts.packed_grouped_reference,
    packed_experts.packed_add_token_reference,
    rope.rope_and_store_reference,
    latent_store.store_latent_reference,
    rows.write_runs_reference,
    rows.gather_inputs_reference,
    sampling.sample_reference,
    masks.apply_masks_reference,
    drafts.repeat_reference,
    drafts.judge_reference,
    drafts.judge_leaves_reference,
    lora.shrink_reference,
    lora.expand_reference,
)
