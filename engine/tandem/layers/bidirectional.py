"""Attention in which every token sees all of its own prompt. It needs no cache."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tandem.layers.backends.base import Ints

# Not cuDNN's, which builds a kernel for each new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# queries, keys and values [tokens, 3, heads, head_dim] -> [tokens, heads * head_dim]
AttendWithin = Callable[[Tensor], Tensor]


def plan_bidirectional(firsts: Ints, counts: Ints, upload: Callable[[np.ndarray], Tensor]) -> AttendWithin:
    """Prompts of about one length are padded and run together, so padding at most doubles a prompt."""
    classes = np.ceil(np.log2(counts))
    groups, places, used = [], np.empty(counts.sum(), np.int64), 0
    for chosen in (classes == size for size in np.unique(classes)):
        offsets = np.arange(counts[chosen].max())
        real = offsets < counts[chosen, None]
        tokens = firsts[chosen, None] + offsets * real
        places[tokens[real]] = used + np.flatnonzero(real)
        used += real.size
        groups.append((upload(tokens), upload(real[:, None, None]).bool()))
    back = upload(places)

    def attend(qkv: Tensor) -> Tensor:
        results = []
        for tokens, real in groups:
            q, k, v = qkv[tokens].permute(2, 0, 3, 1, 4)  # each [prompts, heads, longest, head_dim]
            with sdpa_kernel(KERNELS):
                attended = scaled_dot_product_attention(q, k, v, attn_mask=real)
            results.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(results)[back]

    return attend
