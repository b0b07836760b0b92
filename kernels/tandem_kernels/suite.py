"""The kernels that a model runs on, chosen once at load time: Triton's, or their plain-torch references."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tandem_kernels import experts, latent_store, masks, matmul, norm, rope, rows, sampling


class Suite(NamedTuple):
    matmul: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    add_experts: Callable[..., None]
    rope_and_store: Callable[..., None]
    store_latent: Callable[..., None]
    write_runs: Callable[..., None]
    gather_inputs: Callable[..., None]
    sample: Callable[..., None]
    apply_masks: Callable[..., None]


TRITON = Suite(
    matmul.matmul,
    norm.rms_norm,
    experts.add_experts,
    rope.rope_and_store,
    latent_store.store_latent,
    rows.write_runs,
    rows.gather_inputs,
    sampling.sample,
    masks.apply_masks,
)
TORCH = Suite(
    matmul.matmul_reference,
    norm.rms_norm_reference,
    experts.add_experts_reference,
    rope.rope_and_store_reference,
    latent_store.store_latent_reference,
    rows.write_runs_reference,
    rows.gather_inputs_reference,
    sampling.sample_reference,
    masks.apply_masks_reference,
)
