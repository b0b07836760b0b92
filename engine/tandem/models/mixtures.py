"""The feed-forward blocks of the families that have experts."""

from typing import Any

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.experts import Mixture, Separate, Shared, Stacked
from tandem.layers.linear import Linear
from tandem.layers.parts import Parts
from tandem.models.llama import FeedForward, Mlp, activation
from tandem_kernels.norm import Norm
from tandem_kernels.routing import Router, Rule


def qwen(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    """Qwen2-MoE, which has a gated shared expert, and Qwen3-MoE. Some of their layers may be dense."""
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return Mlp(config, at, index, norm, parts)
    at, shared = f"{at}.mlp", None
    if inner := getattr(config, "shared_expert_intermediate_size", 0):
        gate = parts.tensor(f"{at}.shared_expert_gate.weight", 1, config.hidden_size)
        shared = _shared(config, f"{at}.shared_expert", inner, parts, gate=gate)
    rule = Rule(config.num_experts_per_tok, config.norm_topk_prob)
    router = _router(f"{at}.gate", config.num_experts, norm, rule, parts)
    names = Separate(f"{at}.experts")
    return Mixture(parts, index, router, names, config.moe_intermediate_size, activation(config), shared)


def mixtral(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    at, rule = f"{at}.block_sparse_moe", Rule(config.num_experts_per_tok, renormalise=True)
    router = _router(f"{at}.gate", config.num_local_experts, norm, rule, parts)
    names = Separate(f"{at}.experts", ("w1", "w3", "w2"))
    return Mixture(parts, index, router, names, config.intermediate_size, activation(config))


def granite(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    at, rule = f"{at}.block_sparse_moe", Rule(config.num_experts_per_tok, True, config.residual_multiplier)
    router = _router(f"{at}.router.layer", config.num_local_experts, norm, rule, parts)
    names = Stacked(f"{at}.input_linear", f"{at}.output_linear", "granite")
    return Mixture(parts, index, router, names, config.intermediate_size, activation(config))


def deepseek(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    """V2 and V3, whose first layers are dense."""
    if index < (config.first_k_dense_replace or 0):
        return Mlp(config, at, index, norm, parts)
    at, inner, always = f"{at}.mlp", config.moe_intermediate_size, config.n_shared_experts or 0
    rule, names = _deepseek_rule(config, at, parts), Separate(f"{at}.experts", shared=f"{at}.shared_experts")
    shared, bias = None, getattr(config, "mlp_bias", False)
    modules = [f"{module}.{name}" for module in (f"{names.at}.0", names.shared) for name in names.matrices]
    # Shared experts are experts that every token chooses. Where tokens travel, they fill the wait instead.
    if parts.ranks.experts.size == 1 and not bias and parts.format.alike(parts, modules):
        rule = rule._replace(shared=always)
    elif always:
        shared = _shared(config, names.shared, always * inner, parts, bias)
    router = _router(f"{at}.gate", config.n_routed_experts, norm, rule, parts)
    return Mixture(parts, index, router, names, inner, activation(config), shared)


def _deepseek_rule(config: Any, at: str, parts: Parts) -> Rule:
    rule = Rule(config.num_experts_per_tok, False, float(config.routed_scaling_factor))
    grouped = rule._replace(groups=config.n_group or 1, kept_groups=config.topk_group or 1)
    if config.model_type != "deepseek_v2":
        correction = torch.empty(config.n_routed_experts, dtype=torch.float32, device=parts.device)
        parts.want(f"{at}.gate.e_score_correction_bias", correction)
        return grouped._replace(
            renormalise=bool(config.norm_topk_prob), sigmoid=True, correction=correction, group_best=2
        )
    if config.topk_method not in ("greedy", "group_limited_greedy"):
        raise SetupError(
            f"the topk_method {config.topk_method!r} is not supported, "
            "only 'greedy' and 'group_limited_greedy'"
        )
    return rule if config.topk_method == "greedy" else grouped


def llama4(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    at, inner = f"{at}.feed_forward", config.intermediate_size
    if index not in config.moe_layers:
        return _Dense(config, at, config.intermediate_size_mlp, parts, norm)
    if config.num_experts_per_tok != 1:
        raise SetupError(
            f"Llama 4 with {config.num_experts_per_tok} experts a token is not supported, only 1"
        )
    router = _router(f"{at}.router", config.num_local_experts, norm, Rule(1, False, sigmoid=True), parts)
    names: Separate | Stacked = Stacked(f"{at}.experts.gate_up_proj", f"{at}.experts.down_proj", "llama4")
    if parts.format.name == "compressed-tensors":  # which packs only plain linear modules
        names = Separate(f"{at}.experts")
    shared = _shared(config, f"{at}.shared_expert", inner, parts)
    return Mixture(parts, index, router, names, inner, activation(config), shared, weighs_input=True)


def gpt_oss(config: Any, at: str, index: int, norm: Norm, parts: Parts) -> FeedForward:
    for name, fixed in (("swiglu_limit", 7.0), ("swiglu_alpha", 1.702)):  # in the kernels
        if (given := getattr(config, name, fixed)) != fixed:
            raise SetupError(f"gpt-oss with a `{name}` of {given} is not supported, only {fixed}")
    at, rule = f"{at}.mlp", Rule(config.num_experts_per_tok, renormalise=True)
    router = _router(f"{at}.router", config.num_local_experts, norm, rule, parts, bias=True)
    names = Stacked(f"{at}.experts.gate_up_proj", f"{at}.experts.down_proj", "gpt_oss")
    return Mixture(parts, index, router, names, config.intermediate_size, "clamped")


def _router(name: str, count: int, norm: Norm, rule: Rule, parts: Parts, bias: bool = False) -> Router:
    members, rest = divmod(count, rule.groups)
    if rest or rule.kept_groups > rule.groups or (rule.groups > 1 and members < rule.group_best):
        raise SetupError(
            f"config.json keeps {rule.kept_groups} of {rule.groups} groups, which {count} experts cannot make"
        )
    if not 1 <= rule.chosen <= members * rule.kept_groups:
        raise SetupError(
            f"config.json gives a token {rule.chosen} experts, but it can choose among "
            f"{members * rule.kept_groups}"
        )
    weight = parts.tensor(f"{name}.weight", count, len(norm.weight))
    return Router(norm, weight, parts.tensor(f"{name}.bias", count) if bias else None, rule)


class _Dense:
    def __init__(
        self, config: Any, at: str, inner: int, parts: Parts, norm: Norm | None = None, bias: bool = False
    ) -> None:
        hidden, names = config.hidden_size, {f"{at}.gate_proj": inner, f"{at}.up_proj": inner}
        self.up: Linear = parts.linear(names, hidden, bias, norm, activation(config), split="outputs")
        self.down = parts.linear({f"{at}.down_proj": hidden}, inner, bias, split="inputs")

    def add_to(self, x: Tensor) -> None:
        self.down.add_to(x, self.up(x))


def _shared(
    config: Any, at: str, inner: int, parts: Parts, bias: bool = False, gate: Tensor | None = None
) -> Shared:
    dense = _Dense(config, at, inner, parts, bias=bias)
    dense.down.summed = None  # the mixture sums over the ranks once, for all its experts

    def add(x: Tensor, normed: Tensor) -> None:
        inside = dense.up(normed)
        dense.down.add_to(x, inside if gate is None else inside * torch.sigmoid(normed @ gate.t()))

    return add
