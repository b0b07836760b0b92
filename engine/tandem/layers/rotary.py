"""The table of rotary angles. transformers gives each scaling's frequencies."""

from typing import Any

import torch
from torch import Tensor

from tandem.config.errors import SetupError

# "dynamic" and "longrope" change the angles of cached keys past a length, and are served up to it.
# `stretch` is the way past it.
SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")
MOST_POSITIONS = 1 << 20  # the table has a row for each, and Llama 4 claims ten million


def context_limit(config: Any) -> int:
    """The longest request that the model is made for."""
    rope, trained = getattr(config, "rope_parameters", None) or {}, int(config.max_position_embeddings)
    if chunked := getattr(config, "dual_chunk_attention_config", None):  # plain attention is right up to here
        return int(chunked["original_max_position_embeddings"])
    for each in (rope, *rope.values()):  # types of layers may each have their own
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(trained, int(rope["factor"] * rope.get("original_max_position_embeddings", trained)))
    return min(trained, MOST_POSITIONS)


def stretch(config: Any) -> int | None:
    """Give a `longrope` model the angles of its long context at every length. Returns that context.

    transformers changes angles when a sequence passes the original context, which would outdate cached keys.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope" or rope.get("short_mscale") != rope.get("long_mscale"):
        return None
    rope["short_factor"] = rope["long_factor"]  # so its pages get other names, too
    return int(config.max_position_embeddings)


def rotary_angles(
    config: Any, head_dim: int, positions: int, device: torch.device, kind: str | None = None
) -> Tensor:
    """[positions, turned values] in fp32: cosines, then sines. `kind` picks among a config's layer types."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[kind] if kind else config.rope_parameters
    scaling = rope.get("rope_type", "default")
    if scaling not in SCALINGS:
        raise SetupError(f"rope scaling {scaling!r} is not supported; these are: {', '.join(SCALINGS)}")
    turned = int(head_dim * rope.get("partial_rotary_factor", 1))
    if scaling == "default":
        frequencies, gain = 1 / rope["rope_theta"] ** (torch.arange(0, turned, 2).float() / turned), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[scaling](config, layer_type=kind)
    if device.type == "meta":  # arithmetic there imports torch._dynamo, which takes a second
        return torch.empty(positions, 2 * len(frequencies), device=device)
    angles = torch.arange(positions, device=device).float()[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain
