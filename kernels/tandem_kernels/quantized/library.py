"""Quantised products by other people's kernels, which the tuning times against ours.

FP8 goes to DeepGEMM if it has block scales, and to torch's `_scaled_mm` if it has one scale a row. A matrix
whose inputs stay in 16 bits is unpacked for the one product and given to cuBLAS, which pays for long steps.
"""

import functools
import importlib
import importlib.util
import logging

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.activation import Activation
from tandem_kernels.launch import cdiv, let_next_start, overlap, wait_for_inputs
from tandem_kernels.matmul import LIBRARY, Product, _finish, matmul
from tandem_kernels.norm import Norm
from tandem_kernels.quantized.inputs import in_bytes, ordered
from tandem_kernels.quantized.packed import SPAN, Coding, Packed
from tandem_kernels.quantized.tiles import layout_of, scales_at, span_of, weights_of

log = logging.getLogger(__name__)
UNPACKED_WEIGHTS = 1 << 28  # at most, so that the copy fits in a step's working memory


def serves(weight: Packed, dtype: torch.dtype) -> bool:
    (code, group, height, rounds), (outputs, inputs) = weight.coding, weight.shape
    if not rounds:
        return outputs * inputs <= UNPACKED_WEIGHTS
    if code != "fp8" or dtype != torch.bfloat16 or outputs % 32 or not weight.values.is_cuda:
        return False
    if torch.cuda.get_device_capability(weight.values.device)[0] != 9:
        return False
    if group and not (height == SPAN and importlib.util.find_spec("deep_gemm")):
        return False
    return _works(weight.values.device, group)


@functools.cache
def _works(device: torch.device, group: int) -> bool:
    """DeepGEMM compiles at first use and both interfaces move, so being installed is not enough."""
    height, outputs = group or 1, 2 * SPAN
    values = torch.ones(outputs, SPAN, device=device).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = torch.ones(outputs // height, 1, device=device)
    x, x_scales = values[:17].view(torch.float8_e4m3fn), torch.ones(1, 20, device=device)
    weight = Packed(Coding("fp8", group, height, True), SPAN, values, scales, paired=True)
    try:
        return bool((_in_fp8(x, x_scales, weight, torch.bfloat16) == SPAN).all())
    except (
        ImportError,
        AttributeError,
        AssertionError,
        RuntimeError,
        TypeError,
        ValueError,
        OSError,
    ) as error:
        log.warning("%s is left out, as it does not run: %s", "DeepGEMM" if group else "_scaled_mm", error)
        return False


def _in_fp8(codes: Tensor, x_scales: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
    """[halves, tokens, outputs / halves], from inputs as `in_bytes` gives them."""
    tokens, outputs, values = len(codes), len(weight.values), weight.values.view(codes.dtype)
    if not weight.coding.group:
        by_token, by_output = x_scales.view(-1, 1)[:tokens], weight.scales.view(1, outputs)
        return torch._scaled_mm(codes, values.t(), by_token, by_output, out_dtype=dtype, use_fast_accum=True)[
            None
        ]
    # DeepGEMM's blocks are of neighbouring rows, so gate and up are a product each.
    halves = 1 + weight.paired
    y = codes.new_empty(halves, tokens, outputs // halves, dtype=dtype)
    for half, scales in enumerate(weight.scales.chunk(halves)):
        _deep_gemm((codes, x_scales.t()[:tokens]), (values[half::halves], scales), y[half])
    return y


def _deep_gemm(x: tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor], out: Tensor) -> None:
    importlib.import_module("deep_gemm").fp8_gemm_nt(x, weight, out)


def multiply(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    norm: Norm | None,
    gated: Activation | None,
    out: Tensor | None,
    add: bool,
) -> Tensor:
    """For a matrix that `serves` accepts."""
    if not weight.coding.rounds:
        product = Product(unpack(weight, x.dtype), bias, None, gated)
        return matmul(ordered(x, norm, weight.order), product, LIBRARY, out, add)
    tokens, outputs = x.shape[0], weight.values.shape[0]
    y = _in_fp8(*in_bytes(x, norm, weight.coding), weight, x.dtype)
    if bias is None and out is None and not gated:
        return y.view(tokens, outputs)
    if out is None:
        out = x.new_empty(tokens, outputs // 2 if gated else outputs)
    _after[(tokens, cdiv(outputs, 2048))](
        y, bias, out, outputs, len(y), 2048, gated, add, **overlap(x.device)
    )
    return out


def unpack(weight: Packed, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs], with the columns in the order in which they are held."""
    outputs, inputs = weight.shape
    out = weight.values.new_empty(outputs, inputs, dtype=dtype)
    _unpack[(cdiv(inputs, SPAN), cdiv(outputs, 64))](
        weight.values, weight.scales, weight.offsets, out, outputs, 64, **layout_of(weight)
    )
    return out


@triton.jit
def _unpack(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    outputs: tl.tensor,
    BLOCK_OUT: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    output = tl.minimum(tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT), outputs - 1)
    index = tl.program_id(0)
    raw = span_of(values_ptr + output * tl.num_programs(0) * (16 * BITS), index, BITS)
    scale_at = scales_at(output, outputs, GROUP, HEIGHT, INPUTS)
    for plane in tl.static_range(128 // raw.shape[1]):
        column = index * 128 + plane * 32 + tl.arange(0, raw.shape[1])[None, :]
        weights = weights_of(raw, scales_ptr, offsets_ptr, scale_at, index * 128, plane, CODE, GROUP)
        tl.store(out_ptr + output[:, None] * INPUTS + column, weights, column < INPUTS)


@triton.jit
def _after(
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    outputs: tl.tensor,
    HALVES: tl.constexpr,
    BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Bias, gate and residual sum, for y: [halves, tokens, outputs / halves]."""
    let_next_start(OVERLAP)
    token, tokens, first = tl.program_id(0), tl.num_programs(0), tl.program_id(1) * BLOCK
    width, column = outputs // HALVES, first // HALVES + tl.arange(0, BLOCK // HALVES)
    wait_for_inputs(OVERLAP)
    y = tl.load(y_ptr + token.to(tl.int64) * width + column, column < width, other=0.0)
    if HALVES == 2:
        up = tl.load(y_ptr + (tokens + token).to(tl.int64) * width + column, column < width, other=0.0)
        y = tl.interleave(y, up)
    _finish(y.to(tl.float32)[None, :], bias_ptr, out_ptr, token, first, tokens, outputs, GATED, ADD)
