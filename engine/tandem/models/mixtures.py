"""The feed-forward blocks of the families that are Llama with experts."""

from typing import Any

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.models.llama import FeedForward, Mlp, activation
from tandem_kernels.experts import Experts
from tandem_kernels.norm import Norm


def _experts(config: Any, up: Tensor, down: Tensor, renormalise: bool) -> Experts:
    if activation(config) != "silu":
        raise SetupError("experts with an activation other than 'silu' are not supported")
    return Experts(
        up, down, config.num_experts_per_tok, renormalise, getattr(config, "residual_multiplier", 1.0)
    )


def qwen(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    """Qwen2-MoE, which has a gated shared expert, and Qwen3-MoE. Some of their layers may be dense."""
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return Mlp(config, at, index, norm, parts)
    at, hidden, count = f"{at}.mlp", config.hidden_size, config.num_experts
    weights = parts.expert_weights(
        f"{at}.experts", ("gate_proj", "up_proj", "down_proj"), count, hidden, config.moe_intermediate_size
    )
    experts = _experts(config, *weights, config.norm_topk_prob)
    if not (inner := getattr(config, "shared_expert_intermediate_size", 0)):
        return parts.mixture(norm, f"{at}.gate", experts)

    shared = f"{at}.shared_expert"
    up = parts.linear({f"{shared}.gate_proj": inner, f"{shared}.up_proj": inner}, hidden, gated="silu")
    down = parts.linear({f"{shared}.down_proj": hidden}, inner)
    gate = parts.tensor(f"{shared}_gate.weight", 1, hidden)

    def add_shared(x: Tensor, normed: Tensor) -> None:
        down.add_to(x, up(normed) * torch.sigmoid(normed @ gate.t()))

    return parts.mixture(norm, f"{at}.gate", experts, add_shared)


def mixtral(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    at, sizes = (
        f"{at}.block_sparse_moe",
        (config.num_local_experts, config.hidden_size, config.intermediate_size),
    )
    weights = parts.expert_weights(f"{at}.experts", ("w1", "w3", "w2"), *sizes)
    return parts.mixture(norm, f"{at}.gate", _experts(config, *weights, renormalise=True))


def granite(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    at, sizes = (
        f"{at}.block_sparse_moe",
        (config.num_local_experts, config.hidden_size, config.intermediate_size),
    )
    weights = parts.stacked_expert_weights(f"{at}.input_linear", f"{at}.output_linear", *sizes)
    experts = _experts(config, *weights, renormalise=True)
    return parts.mixture(norm, f"{at}.router.layer", experts)
