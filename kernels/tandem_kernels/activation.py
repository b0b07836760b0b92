"""The gated activation, f(gate) * up.

Gate and up alternate, column by column. So any tile of a matrix product holds whole pairs, and can apply
the activation before it stores.
"""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import cdiv, let_next_start, overlap, wait_for_inputs

BLOCK = 1024
Activation = Literal["silu", "gelu"]  # the second in its tanh form


def gate_reference(x: Tensor, activation: Activation = "silu") -> Tensor:
    """[tokens, 2 * width] -> [tokens, width]."""
    gates, functional = x[:, 0::2].float(), torch.nn.functional
    gates = functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate="tanh")
    return (gates * x[:, 1::2]).to(x.dtype)


def gate(x: Tensor, activation: Activation = "silu") -> Tensor:
    """[tokens, 2 * width], contiguous -> [tokens, width]."""
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width)
    _gate[(tokens, cdiv(width, BLOCK))](x, out, activation, width, BLOCK, **overlap(x.device))
    return out


@triton.jit
def gate_pairs(pairs: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """[..., 2] in fp32 -> [...]."""
    gate, up = tl.split(pairs)
    # (1 + tanh(y)) / 2 is sigmoid(2 y).
    opening = gate if ACTIVATION == "silu" else 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate * tl.sigmoid(opening) * up


@triton.jit
def _gate(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    source = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + token * 2 * WIDTH + source, source < 2 * WIDTH, other=0.0).to(tl.float32)
    tl.store(
        out_ptr + token * WIDTH + column, gate_pairs(tl.reshape(x, (BLOCK, 2)), ACTIVATION), column < WIDTH
    )
