"""Some rows of a `Packed` matrix times one token, with few enough instructions to keep up with the memory.

A thread takes a piece of 16 bytes from each row, and scales the piece's sum and not its weights. Codes are
not converted: masked into the low bits of an fp32 they are a tiny multiple of their value, which a GPU
multiplies at full speed. Inputs are raised by 2^64, so that the products are normal numbers again.
"""

import triton
import triton.language as tl

from tandem_kernels.launch import prefetch, wait_for_inputs


@triton.jit
def _pieces(rows: tl.tensor, piece: tl.tensor, PIECES: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """[pieces, rows, 16 bytes or 4 words]. Those past the end repeat the last, and meet inputs of 0."""
    starts = (rows[None, :] + tl.minimum(piece, PIECES - 1)[:, None] * 16)[:, :, None]
    if BITS == 4:
        starts = starts.to(tl.pointer_type(tl.int32))
    return tl.load(starts + tl.arange(0, 16 if BITS == 8 else 4), eviction_policy="evict_first")


@triton.jit
def _eight_inputs(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    order_ptr: tl.tensor,
    first: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[pieces, 1, 8] times the norm's weights, and the sum of their squares before that."""
    column = first[:, None, None] + tl.arange(0, 8)
    inside = column < INPUTS
    if order_ptr is not None:
        column = tl.load(order_ptr + column, inside, other=0)
    x = tl.load(x_ptr + column, inside, other=0.0).to(tl.float32)
    squares = tl.sum(x * x, 2)
    if norm_ptr is not None:
        norm = tl.load(norm_ptr + column, inside, other=0.0).to(tl.float32)
        x *= norm + NORM_OFFSET if NORM_OFFSET != 0 else norm
    return x, squares


@triton.jit
def _byte_sums(raw: tl.tensor, x: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """raw: [pieces, rows, 8]; x: [pieces, 1, 8] -> [pieces, rows]."""
    if CODE == "fp8":
        sums = tl.sum(raw.to(tl.float8e4nv, bitcast=True).to(tl.float32) * x, 2)
    elif CODE == "int8":
        tiny = (raw ^ 128).to(tl.int32).to(tl.float32, bitcast=True)
        sums = tl.sum(tiny * (x * 2.0**64), 2) * 2.0**85 - tl.sum(x, 2) * 128
    else:
        tiny = (raw.to(tl.int32) << 24 >> 4 & -0x78100000).to(tl.float32, bitcast=True)  # sign, bits 20 to 26
        sums = tl.sum(tiny * (x * 2.0**64), 2) * 2.0**56
    return sums


@triton.jit
def _add_plane(
    total: tl.tensor, words: tl.tensor, x: tl.tensor, PLANE: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """total, words: [pieces, rows, 4]; x: [pieces, 1, 8]. Adds products over 2^85; int4 keeps its 8."""
    halves = tl.split(tl.reshape(x, (x.shape[0], 1, 4, 2)))
    for half in tl.static_range(2):
        total += _product(words, halves[half], 16 * half + 4 * PLANE, CODE)
    return total


@triton.jit
def _product(words: tl.tensor, x: tl.tensor, BIT: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    if CODE == "fp4":
        bits, factor = words << 28 - BIT >> 6 & -0x7E400000, x * 2.0**41  # sign, bits 22 to 24
    elif BIT <= 20:
        bits, factor = words & 15 << BIT, x * 2.0 ** (64 - BIT)
    else:
        bits, factor = words >> 8 & 15 << BIT - 8, x * 2.0 ** (72 - BIT)
    return bits.to(tl.float32, bitcast=True) * factor


@triton.jit
def _scaled(
    sums: tl.tensor,
    x_sums: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    scale_at: tl.tensor,
    first: tl.tensor,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """[pieces, rows], by the scales of the groups that the inputs `first` are in, if there are groups."""
    if GROUP:
        at = scale_at[None, :] + (tl.minimum(first, INPUTS - 1) // GROUP)[:, None]
        sums *= tl.load(scales_ptr + at).to(tl.float32)
        if offsets_ptr is not None:
            sums += x_sums * tl.load(offsets_ptr + at).to(tl.float32)
    return sums


@triton.jit
def _add_pieces(
    running: tl.tuple,
    raw: tl.tensor,
    piece: tl.tensor,
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    scale_at: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`running` has the sums of products [pieces, rows], and of the inputs and their squares [pieces, 1]."""
    TOGETHER: tl.constexpr = GROUP // 32 if GROUP >= 32 else 1 if GROUP > 0 else 4  # planes with one scale
    acc, all_inputs, squares = running
    if BITS == 8:
        # By halves, since one load would spread a piece's 16 inputs over two threads.
        halves = tl.split(tl.permute(tl.reshape(raw, (raw.shape[0], raw.shape[1], 2, 8)), (0, 1, 3, 2)))
        sums, x_sums = tl.zeros(acc.shape, tl.float32), tl.zeros(squares.shape, tl.float32)
        for half in tl.static_range(2):
            x, more = _eight_inputs(x_ptr, norm_ptr, order_ptr, piece * 16 + half * 8, NORM_OFFSET, INPUTS)
            sums += _byte_sums(halves[half], x, CODE)
            squares, x_sums = squares + more, x_sums + tl.sum(x, 2)
        acc += _scaled(sums, x_sums, scales_ptr, offsets_ptr, scale_at, piece * 16, GROUP, INPUTS)
        all_inputs += x_sums
    else:
        for leader in tl.static_range(0, 4, TOGETHER):
            total, x_sums = tl.zeros(raw.shape, tl.float32), tl.zeros(squares.shape, tl.float32)
            for plane in tl.static_range(leader, leader + TOGETHER):
                first = piece // 4 * 128 + plane * 32 + piece % 4 * 8
                x, more = _eight_inputs(x_ptr, norm_ptr, order_ptr, first, NORM_OFFSET, INPUTS)
                total = _add_plane(total, raw, x, plane, CODE)
                squares, x_sums = squares + more, x_sums + tl.sum(x, 2)
            sums = tl.sum(total, 2) * 2.0**85
            if CODE == "int4":
                sums -= x_sums * 8
            acc += _scaled(sums, x_sums, scales_ptr, offsets_ptr, scale_at, first, GROUP, INPUTS)
            all_inputs += x_sums
    return acc, all_inputs, squares


@triton.jit
def times_vector(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    row: tl.tensor,
    scale_at: tl.tensor,
    eps: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:
    """[rows] in fp32. With WAIT, it asks for all its weights and then waits for x."""
    PIECES: tl.constexpr = (INPUTS + 127) // 128 * BITS
    AT_ONCE: tl.constexpr = BLOCK_IN * BITS // 128
    rows = values_ptr + row.to(tl.int64) * (PIECES * 16)
    piece = tl.arange(0, AT_ONCE)
    raw = _pieces(rows, piece, PIECES, BITS)
    if GROUP == 0:
        scale = tl.load(scales_ptr + scale_at).to(tl.float32)
        if offsets_ptr is not None:
            offset = tl.load(offsets_ptr + scale_at).to(tl.float32)
    if WAIT:
        for ahead in tl.static_range(AT_ONCE, PIECES, 256):
            prefetch(rows[:, None] + tl.minimum(ahead + tl.arange(0, 32) * 8, PIECES - 1)[None, :] * 16)
        if GROUP:
            line = scale_at[:, None] + tl.minimum(tl.arange(0, 16) * 32, (INPUTS - 1) // GROUP)[None, :]
            prefetch(scales_ptr + line)
            if offsets_ptr is not None:
                prefetch(offsets_ptr + line)

    wait_for_inputs(WAIT)
    nothing = tl.zeros((AT_ONCE, 1), tl.float32)
    running = tl.zeros((AT_ONCE, row.shape[0]), tl.float32), nothing, nothing
    running = _add_pieces(
        running, raw, piece, x_ptr, norm_ptr, scales_ptr, offsets_ptr, order_ptr, scale_at,
        NORM_OFFSET, CODE, BITS, GROUP, INPUTS,
    )  # fmt: skip
    for start in range(AT_ONCE, PIECES, AT_ONCE):  # unrolled, it would load a long row at once, and spill
        later = _pieces(rows, start + piece, PIECES, BITS)
        running = _add_pieces(
            running, later, start + piece, x_ptr, norm_ptr, scales_ptr, offsets_ptr, order_ptr, scale_at,
            NORM_OFFSET, CODE, BITS, GROUP, INPUTS,
        )  # fmt: skip
    acc, all_inputs, squares = running
    y = tl.sum(acc, 0)
    if GROUP == 0:
        y *= scale
        if offsets_ptr is not None:
            y += offset * tl.sum(all_inputs, 0)
    if norm_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares, 0) / INPUTS + eps)
    return y
