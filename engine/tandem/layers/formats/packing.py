"""From the schemes of a product's matrices to one `Packed` matrix, and the readers that fill it.

Nothing is rounded again. Where matrices differ, or a rank's share cuts a block or a group, the finer layout
is taken and scales are repeated. A reader works on a few rows at a time, and keeps only their bytes.
Scales and offsets are refused, while they are still on the host, unless they are finite as they will be held.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.formats.scheme import Scheme, Stored
from tandem.layers.share import ShardingError, Share, places
from tandem.weights.checkpoint import Read
from tandem_kernels.launch import cdiv, has_fp8
from tandem_kernels.quantized.packed import SPAN, Code, Coding, Packed, decode, pack

if TYPE_CHECKING:
    from tandem.layers.parts import Parts

WEIGHTS_AT_ONCE = 1 << 21
SMALLEST_GROUP = 16


class Matrix(NamedTuple):
    scheme: Scheme
    share: Share


def can_join(schemes: Sequence[Scheme]) -> bool:
    codes = {scheme.code for scheme in schemes}
    return (len(codes) == 1 or codes == {"int4", "int8"}) and len({s.ordered for s in schemes}) == 1


def rounding_pays(parts: "Parts", code: Code) -> bool:
    """Whether products of 8 bits are faster here, and nobody has asked for the precision of fp32."""
    return (
        parts.device.type == "cuda"
        and parts.dtype.itemsize == 2
        and (code == "int8" or has_fp8(parts.device))
    )


def empty_packed(parts: "Parts", products: Sequence[Sequence[Matrix]], paired: bool, *slots: int) -> Packed:
    """For one product, or for one of each expert."""
    matrices = [matrix for product in products for matrix in product]
    schemes, first = [matrix.scheme for matrix in matrices], products[0]
    rows = [rows for _, share in first for rows in share.rows]
    outputs, inputs = sum(map(len, rows)), len(first[0].share.columns)
    code = "int8" if any(scheme.code == "int8" for scheme in schemes) else schemes[0].code
    group = math.gcd(*map(_group, matrices))
    in_blocks = all(
        scheme.height % SPAN == 0 and rows.start % SPAN == 0
        for scheme, share in matrices
        for rows in share.rows
    ) and (paired or all(len(before) % SPAN == 0 for before in rows[:-1]))
    has_offsets, eight_bits = any(s.has_offsets for s in schemes), all(s.rounds for s in schemes)
    rounds = eight_bits and group in (0, SPAN) and not has_offsets and rounding_pays(parts, code)
    coding = Coding(code, group, SPAN if in_blocks else 1, rounds)

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(*slots, *shape, dtype=dtype, device=parts.device)

    scale_rows = sum(cdiv(len(some), coding.height) for some in rows)
    grid = torch.float32 if code == "fp8" or eight_bits else parts.dtype, scale_rows, coding.groups(inputs)
    return Packed(
        coding,
        inputs,
        empty(torch.uint8, outputs, coding.row_bytes(inputs)),
        empty(*grid),
        empty(*grid) if has_offsets else None,
        empty(torch.int32, inputs) if schemes[0].ordered else None,
        paired,
    )


def _group(matrix: Matrix) -> int:
    """The largest that the kernels have, among those whose columns all have the same scale."""
    scheme, (name, (_, inputs), _, columns) = matrix
    if scheme.ordered and len(columns) < inputs:
        raise ShardingError(
            f"the inputs of {name} cannot be cut, since its activation order mixes their groups"
        )
    if not scheme.group:
        return 0
    if math.gcd(scheme.group, SPAN) < SMALLEST_GROUP:
        raise SetupError(f"{name} has groups of {scheme.group}, and only multiples of 16 are supported")
    # The ends count too, so that every rank refuses if one does.
    cuts = [cut for cut in (columns.start, columns.stop) if cut < inputs]
    if (group := math.gcd(scheme.group, SPAN, *cuts)) < SMALLEST_GROUP:
        raise ShardingError(
            f"the {inputs} inputs of {name} have a scale for every {scheme.group}, "
            f"and can be cut only at multiples of {SMALLEST_GROUP}"
        )
    return group


def want_packed(
    parts: "Parts",
    weight: Packed,
    matrices: Sequence[Matrix],
    key: str = "",
    view: Callable[[Stored], Stored] | None = None,
    source: str = "",
) -> None:
    """Have one matrix filled. `key` sets targets apart.

    `view` gives the tensors that schemes read, and `source` names the one that it takes the scales from.
    """

    def want(name: str, target: Tensor, read: Callable[[Stored], Tensor]) -> None:
        parts.want(f"{name}.packed{key}", target, (lambda stored: read(view(stored))) if view else read)

    coding, shares = weight.coding, [matrix.share for matrix in matrices]
    for matrix, place in zip(matrices, places(weight.values, shares, weight.paired), strict=True):
        want(f"{matrix.share.name}.values", place, partial(_values, matrix, coding))
    for what, grid in (("scales", weight.scales), ("offsets", weight.offsets)):
        if grid is None:
            continue
        blocks = [sum(cdiv(len(rows), SPAN) for rows in share.rows) for share in shares]
        parted = grid.split(blocks) if coding.height > 1 else places(grid, shares, weight.paired)
        for matrix, place in zip(matrices, parted, strict=True):
            name = matrix.share.name
            read = partial(_grid, matrix, coding, what == "offsets")
            tensor = source or matrix.scheme.source_of_scales(name)
            want(f"{name}.{what}", place, partial(_read_finite, read, grid.dtype, what, tensor))
    if weight.order is not None:
        want(f"{shares[0].name}.order", weight.order, partial(_order, matrices))


def dequantized(matrix: Matrix, dtype: torch.dtype, stored: Stored) -> Tensor:
    """The share's weights: [outputs, columns]."""
    scheme, share = matrix
    columns = slice(share.columns.start, share.columns.stop)
    source = scheme.source_of_scales(share.name)
    groups = torch.arange(share.shape[1]) // (scheme.group or share.shape[1])
    if scheme.ordered:
        groups = groups[scheme.order(stored, share).argsort()]

    def read(rows: slice) -> Tensor:
        weights = decode(scheme.codes(stored, share, rows)[:, columns], scheme.code)
        weights *= scheme.scales(stored, share, rows)[:, groups[columns]]
        if scheme.has_offsets:
            weights += scheme.offsets(stored, share, rows)[:, groups[columns]]
        return _finite(weights, dtype, "weights", source)

    return _collect(share, read, len(share.columns), dtype)


def _finite(values: Tensor, dtype: torch.dtype, what: str, source: str) -> Tensor:
    """`values`, if they are finite in `dtype`. Their two ends tell, since a NaN anywhere shows in both."""
    ends = torch.stack(values.aminmax()) if values.numel() else values
    if not ends.isfinite().all():
        raise SetupError(
            f"the checkpoint's {source} gives {what} that are NaN or infinite: "
            "fetch it again, or quantise the model again"
        )
    if not ends.to(dtype).isfinite().all():
        wider = "bfloat16" if dtype == torch.float16 else "float32"
        raise SetupError(
            f"the checkpoint's {source} gives {what} of up to {ends.abs().max():.3g}, "
            f"which overflow {dtype}: fetch it again, or set `engine.dtype: {wider}` (--dtype {wider})"
        )
    return values


def _read_finite(read: Read, dtype: torch.dtype, what: str, source: str, stored: Stored) -> Tensor:
    return _finite(read(stored), dtype, what, source)


def _slices(share: Share) -> Iterator[slice]:
    step = cdiv(WEIGHTS_AT_ONCE, share.shape[1] * SPAN) * SPAN
    for rows in share.rows:
        yield from (slice(start, min(start + step, rows.stop)) for start in rows[::step])


def _collect(share: Share, read: Callable[[slice], Tensor], width: int, dtype: torch.dtype) -> Tensor:
    result, done = torch.empty(share.outputs, width, dtype=dtype), 0
    for rows in _slices(share):
        piece = read(rows)
        result[done : done + len(piece)] = piece
        done += len(piece)
    return result


def _values(matrix: Matrix, coding: Coding, stored: Stored) -> Tensor:
    scheme, share = matrix
    columns = (
        scheme.order(stored, share) if scheme.ordered else slice(share.columns.start, share.columns.stop)
    )

    def read(rows: slice) -> Tensor:
        codes = scheme.codes(stored, share, rows)[:, columns]
        return pack(codes if scheme.code == coding.code else codes - 8, coding)  # int4 among int8

    return _collect(share, read, coding.row_bytes(len(share.columns)), torch.uint8)


def _grid(matrix: Matrix, coding: Coding, offsets: bool, stored: Stored) -> Tensor:
    scheme, share = matrix
    firsts = share.columns.start + torch.arange(coding.groups(len(share.columns))) * coding.group
    groups = firsts.clamp(max=share.columns.stop - 1) // (scheme.group or share.shape[1])
    if offsets and not scheme.has_offsets:
        return torch.zeros(share.outputs, len(groups))
    read = scheme.offsets if offsets else scheme.scales
    return torch.cat([read(stored, share, rows)[:: coding.height, groups] for rows in _slices(share)])


def _order(matrices: Sequence[Matrix], stored: Stored) -> Tensor:
    first, *others = (scheme.order(stored, share) for scheme, share in matrices)
    if not all(first.equal(other) for other in others):
        names = " and ".join(share.name for _, share in matrices)
        raise SetupError(f"{names} have different activation orders, and Tandem multiplies them as one")
    return first.int()
