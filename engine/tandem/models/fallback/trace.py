"""Learning what a model asks of attention, from a run on tensors that have shapes and no values.

Such a run also fails wherever the model would read a value on the host, which a CUDA graph cannot do.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tandem.layers.attention import HeadShape
from tandem.models.fallback.bridge import TRACED, Mask, Unfit, attending, skeleton, trunk_of
from tandem_kernels.attention import Softmax

TOKENS = 3
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
# What attention is told that changes nothing here. Any other option that is set is one we do not know.
HARMLESS = {"dropout", "position_ids", "use_cache", "cache_position", "return_dict", "deterministic"}


class Call(NamedTuple):
    softmax: Softmax
    sinks: str | None  # the name of that parameter


class Trace(NamedTuple):
    shape: HeadShape
    calls: list[Call]
    products: set[str]  # the plain linear modules that were called
    output: type  # of the trunk
    width: int
    vocab_size: int
    has_experts: bool
    token_values: int  # about the most activations that a token needs at a time


def trace(kind: Any, config: Any, context: int) -> Trace:
    others = set(getattr(config, "layer_types", None) or []) - ATTENTION_LAYERS
    if others or getattr(kind, "_is_stateful", False):
        raise Unfit(
            f"it has layers that are not plain attention ({', '.join(sorted(others)) or 'recurrent'})"
        )
    if config.is_encoder_decoder:
        raise Unfit("it has an encoder")
    meta = torch.device("meta")
    model = skeleton(kind, config, torch.float32, meta, TRACED, "batched_mm")
    names, head = (
        {id(weight): name for name, weight in model.named_parameters()},
        model.get_output_embeddings(),
    )
    calls: list[Call] = []
    shapes, products, outputs = set(), set(), []

    def note(
        module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        if not q.shape[::2] == k.shape[::2] == (TOKENS, 1):
            raise Unfit("it attends to something other than its tokens")
        if k.shape != v.shape or q.shape[3] % 2:
            raise Unfit(f"its keys are {k.shape[3]} wide and its values {v.shape[3]}, not equal and even")
        sinks = options.pop("s_aux", None)
        if sinks is not None and id(sinks) not in names:
            raise Unfit("it computes its attention sinks")
        shapes.add(HeadShape(q.shape[1], k.shape[1], q.shape[3]))
        calls.append(Call(_softmax(module, q.shape[3], mask, options, context), names.get(id(sinks))))
        return q.transpose(1, 2).contiguous()

    for name, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D):
            module.register_forward_hook(lambda *_, name=name: products.add(name))
    trunk_of(model).register_forward_hook(lambda module, inputs, output: outputs.append(output))
    ids = torch.zeros(TOKENS, 1, dtype=torch.long, device=meta)
    try:
        with attending(note):
            logits = model(input_ids=ids, position_ids=ids, attention_mask=ids.bool(), use_cache=False).logits
    except Unfit:
        raise
    except Exception as error:  # the model's code may raise anything
        if calls or getattr(kind, "_supports_attention_backend", False):
            raise Unfit(_cause(error)) from error
    if not calls:
        raise Unfit("its attention does not go through transformers' AttentionInterface")
    if len(shapes) > 1:
        raise Unfit("its layers differ in the number or the width of their heads")
    if len(outputs) != 1:
        raise Unfit("it does not divide into a decoder and a head")
    stacks = [w for name, w in model.named_parameters() if w.dim() == 3 and ".experts." in name]
    inner = [
        module for module in model.modules() if isinstance(module, nn.Linear | Conv1D) and module is not head
    ]
    widths = [outputs[0][0].shape[-1], *(max(module.weight.shape) for module in inner)]
    widths += [getattr(config, "num_experts_per_tok", 1) * max(stack.shape[1:]) for stack in stacks]
    sizes = outputs[0][0].shape[-1], logits.shape[-1]
    # Nothing is fused, so a gate, its activation and their product are all held.
    return Trace(shapes.pop(), calls, products, type(outputs[0]), *sizes, bool(stacks), 3 * max(widths))


def _cause(error: Exception) -> str:
    said = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if "meta" in said.lower() or "data-independent" in said:
        return f"it reads values on the host in the middle of a step ({said})"
    if "'Mask'" in said:
        return f"it computes with its attention mask ({said})"
    return f"its code fails on a step of single tokens ({said})"


def _softmax(module: nn.Module, head_dim: int, mask: Any, options: dict[str, Any], context: int) -> Softmax:
    scale, cap = options.pop("scaling", None), options.pop("softcap", None)
    window, causal = options.pop("sliding_window", None), options.pop("is_causal", None)
    unknown = [
        name
        for name, value in options.items()
        if name not in HARMLESS and not name.startswith("output_") and value is not None
    ]
    if unknown:
        raise Unfit(f"its attention takes `{unknown[0]}`, which ours does not have")
    softmax = Softmax(head_dim**-0.5 if scale is None else float(scale), window or None, cap or None)
    if mask is None and (getattr(module, "is_causal", True) if causal is None else causal):
        return softmax
    if not isinstance(mask, Mask):
        raise Unfit("its attention is not causal, or has a mask or a bias of its own making")

    softmax, zero = softmax._replace(window=mask.window), torch.tensor(0)
    edge, keys = mask.window or 1, torch.arange(context)
    queries = torch.tensor([0, 1, edge - 1, edge, edge + 1, context // 2, context - 1]).clamp(max=context - 1)
    seen = mask.sees(zero, zero, queries[:, None], keys)
    if seen.is_meta or not softmax.visible(queries, keys).eq(seen).all():
        raise Unfit("its attention is neither causal nor a causal sliding window")
    return softmax
