"""The inner loops that dense layers and experts share: some rows of a `Packed` matrix times some tokens."""

import functools
from typing import Any

import triton
import triton.language as tl

from tandem_kernels.launch import has_fp8
from tandem_kernels.quantized.packed import Coding, Packed

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no PTX


def layout_of(weight: Packed) -> dict[str, Any]:
    """The constants by which a kernel knows the layout."""
    return _layout(weight.coding, weight.inputs, weight.paired, has_fp8(weight.values.device))


@functools.cache
def _layout(coding: Coding, inputs: int, paired: bool, native: bool) -> dict[str, Any]:
    return {
        "CODE": "fp8 by shifts" if coding.code == "fp8" and not native else coding.code,
        "BITS": coding.bits,
        "GROUP": coding.group,
        "HEIGHT": coding.height * (1 + paired) if coding.height > 1 else 1,
        "INPUTS": inputs,
    }


@triton.jit
def scales_at(
    output: tl.tensor, outputs: tl.tensor, GROUP: tl.constexpr, HEIGHT: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """Where an output's scales start. HEIGHT is 256 for blocks whose rows alternate."""
    row = output // HEIGHT
    if HEIGHT == 256:
        row += output % 2 * ((outputs + 255) // 256)
    if GROUP:
        row *= (INPUTS + 127) // 128 * (128 // GROUP)
    return row


@triton.jit
def span_of(rows: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[rows, 128] bytes, or [rows, 32] words of four planes."""
    if BITS == 8:
        raw = tl.load(rows[:, None] + index * 128 + tl.arange(0, 128)[None, :])
    else:
        words = rows.to(tl.pointer_type(tl.uint16))
        raw = tl.load(words[:, None] + index * 32 + tl.arange(0, 32)[None, :])
    return raw


@triton.jit
def _field(words: tl.tensor, LEFT: tl.constexpr, MASK: tl.constexpr, SET: tl.constexpr) -> tl.tensor:
    """`words << LEFT & MASK | SET`, two words to a register. The compiler would take them one by one."""
    if INTERPRETED:
        bits = (words << LEFT if LEFT >= 0 else words >> -LEFT) & MASK | SET
    else:
        bits = tl.inline_asm_elementwise(_field_in_ptx(LEFT, MASK, SET), "=r,r", [words], tl.uint16, True, 2)
    return bits


@triton.constexpr_function
def _field_in_ptx(left: int, mask: int, ones: int) -> str:
    shift = f"shl.b32 $0, $1, {left};" if left >= 0 else f"shr.b32 $0, $1, {-left};"
    return f"{shift} lop3.b32 $0, $0, {mask * 0x10001}, {ones * 0x10001}, 0xEA;"


@triton.jit
def _values(raw: tl.tensor, PLANE: tl.constexpr, CODE: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Exact in every type. Whole numbers are set into the mantissa of a power of two."""
    HALF: tl.constexpr = tl.bfloat16 if TYPE.is_bf16() else tl.float16
    if CODE == "int4":
        POWER: tl.constexpr = 0x4300 if TYPE.is_bf16() else 0x6400
        values = _field(raw, -4 * PLANE, 15, POWER).to(HALF, bitcast=True) - (136 if TYPE.is_bf16() else 1032)
    elif CODE == "fp4":
        AT: tl.constexpr = 6 if TYPE.is_bf16() else 9
        bits = _field(raw, 12 - 4 * PLANE, 0x8000, 0) | _field(raw, AT - 4 * PLANE, 7 << AT, 0)
        values = bits.to(HALF, bitcast=True) * (2.0**126 if TYPE.is_bf16() else 2.0**14)
    elif CODE == "int8":
        values = raw.to(tl.int8, bitcast=True)
    elif CODE == "fp8":
        values = raw.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = raw.to(tl.uint16)
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True) * 256.0
    return values.to(TYPE)


@triton.jit
def _spread(starts: tl.tensor, first: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The scales of WIDTH inputs from `first`, in a shape that broadcasts to [rows, WIDTH]."""
    if GROUP == 0:
        scales = tl.load(starts)[:, None]
    elif GROUP >= WIDTH:
        scales = tl.load(starts + first // GROUP)[:, None]
    else:
        few = tl.load(starts[:, None] + first // GROUP + tl.arange(0, WIDTH // GROUP)[None, :])
        wide = tl.broadcast_to(few[:, :, None], (few.shape[0], few.shape[1], GROUP))
        scales = tl.reshape(wide, (few.shape[0], WIDTH))
    return scales


@triton.jit
def weights_of(
    raw: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    scale_at: tl.tensor,
    span: tl.tensor,
    PLANE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """One plane of a span, dequantised in the type of the scales."""
    first = span if GROUP == 128 else span + PLANE * 32
    scales = _spread(scales_ptr + scale_at, first, GROUP, raw.shape[1])
    weights = _values(raw, PLANE, CODE, scales.dtype) * scales
    if offsets_ptr is not None:
        weights += _spread(offsets_ptr + scale_at, first, GROUP, raw.shape[1])
    return weights


@triton.jit
def times_tile(
    x_rows: tl.tensor,
    rows: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    order_at: tl.tensor,
    scale_at: tl.tensor,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens] in fp32. Weights are dequantised in registers, where only a left operand may be."""
    acc = tl.zeros((rows.shape[0], x_rows.shape[0]), tl.float32)
    for index in tl.range((WIDTH + 127) // 128, num_stages=STAGES):
        raw = span_of(rows, index, BITS)
        for plane in tl.static_range(128 // raw.shape[1]):
            column = index * 128 + plane * 32 + tl.arange(0, raw.shape[1])[None, :]
            inside = column < WIDTH
            if order_ptr is not None:
                column = tl.load(order_ptr + order_at + column, inside, other=0)
            if WIDTH % 128 == 0:
                x = tl.load(x_rows[:, None] + column)
            else:
                x = tl.load(x_rows[:, None] + column, inside, other=0.0)
            weights = weights_of(raw, scales_ptr, offsets_ptr, scale_at, index * 128, plane, CODE, GROUP)
            acc = tl.dot(weights.to(x.dtype), tl.trans(x), acc, input_precision="ieee")
    return acc


@triton.jit
def times_bytes(
    left_rows: tl.tensor,
    left_scales: tl.tensor,
    left_step: tl.tensor,
    right_rows: tl.tensor,
    right_scales: tl.tensor,
    right_step: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[left, right] in fp32, of two operands in 8 bits. A row's scales lie a step apart.

    The right may have just one or two scales for all its rows, which then take turns.
    """
    SUM: tl.constexpr = tl.int32 if left_rows.dtype.element_ty == tl.int8 else tl.float32
    acc = tl.zeros((left_rows.shape[0], right_rows.shape[0]), tl.float32 if GROUP > 0 else SUM)
    for index in tl.range((WIDTH + 127) // 128, num_stages=STAGES):
        column = index * 128 + tl.arange(0, 128)[None, :]
        left, right = tl.load(left_rows[:, None] + column), tl.load(right_rows[:, None] + column)
        if GROUP:
            both = factors(left_scales + index * left_step, right_scales + index * right_step, acc.shape[1])
            acc += tl.dot(left, tl.trans(right), out_dtype=SUM) * both
        else:
            acc = tl.dot(left, tl.trans(right), acc, out_dtype=SUM)
    if GROUP == 0:
        acc = acc.to(tl.float32) * factors(left_scales, right_scales, acc.shape[1])
    return acc


@triton.jit
def factors(left_scales: tl.tensor, right_scales: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """With few scales on the right, a thread multiplies them once a row, and not once a result."""
    left, right = tl.load(left_scales)[:, None], tl.load(right_scales)
    if right.shape[0] == 2 and COLUMNS > 2:
        gate, up = tl.split(right)
        both = tl.where(tl.arange(0, COLUMNS)[None, :] % 2 == 0, left * gate, left * up)
    else:
        both = left * right[None, :]
    return both
