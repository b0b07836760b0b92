"""Where transformers calls out for attention, and how a model of its kind is made without weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

SERVED, TRACED = "tandem", "tandem_traced"  # only the second is given masks
# (module, q, k, v, mask, options), with q, k, v: [tokens, heads, 1, head_dim] -> [tokens, 1, heads, head_dim]
Handler = Callable[[nn.Module, Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]

# Not every model passes its keyword arguments down to its attention layers.
_handler: ContextVar[Handler] = ContextVar("handler")


class Unfit(Exception):
    """Why a model cannot be run right, as a clause."""


class Mask(NamedTuple):
    """A mask as its rule. A model that tries to compute with it fails."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of sequence, head, query and key
    window: int | None


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _handler.get()(module, query, key, value, attention_mask, options), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size)


AttentionInterface.register(SERVED, _attention)
AttentionInterface.register(TRACED, _attention)
AttentionMaskInterface.register(TRACED, _mask)


@contextmanager
def attending(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        with torch.no_grad():
            yield
    finally:
        _handler.reset(token)


def skeleton(
    kind: Any, config: Any, dtype: torch.dtype, device: torch.device, attention: str, experts: str
) -> Any:
    """The model with parameters that hold no memory. The buffers that it computes are on `device`."""

    def hollow(module: nn.Module, name: str, weight: Tensor | None) -> Any:
        return None if weight is None or weight.is_meta else nn.Parameter(weight.to("meta"), False)

    with nn.modules.module.register_module_parameter_registration_hook(hollow):
        model = kind._from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager").eval()
    model.config._attn_implementation, model.config._experts_implementation = attention, experts
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
        # These change their angles past a length that `context_limit` keeps requests from.
        scaling = getattr(module, "rope_type", None)
        if isinstance(scaling, dict):
            module.rope_type = dict.fromkeys(scaling, "default")
        elif scaling:
            module.rope_type = "default"
    return model


def trunk_of(model: Any) -> nn.Module:
    """The part from tokens to hidden states."""
    trunk = model.get_decoder()
    return model.base_model if trunk is model or trunk is model.get_output_embeddings() else trunk
