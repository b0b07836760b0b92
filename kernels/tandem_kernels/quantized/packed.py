"""The one layout of quantised weights on the device, and what it means in plain torch.

A weight is `value * scale + offset`. Rows are padded to whole spans of 128 inputs, with values that may be
anything finite. In four bits a span is 32 words of 16 bits, and word w holds inputs w, w + 32, w + 64 and
w + 96, from its low end up. So each of those four planes is a tile of its own, and no kernel has to shuffle.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tandem_kernels.launch import cdiv

SPAN = 128
Code = Literal["fp8", "int8", "fp4", "int4"]  # e4m3; two's complement; e2m1; the value plus 8
BYTE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
LARGEST = {"fp8": 448.0, "int8": 127.0}
_HALF_BYTES = {
    "int4": [float(n - 8) for n in range(16)],
    "fp4": [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)],
}


class Coding(NamedTuple):
    code: Code
    group: int = 0  # inputs that share a scale: 16, 32, 64 or 128, or 0 for all
    height: int = 1  # outputs that share a scale: 1 or 128
    rounds: bool = False  # steps of several tokens round their inputs to the same 8 bits

    @property
    def bits(self) -> int:
        return 8 if self.code in BYTE_TYPES else 4

    def row_bytes(self, inputs: int) -> int:
        return cdiv(inputs, SPAN) * SPAN * self.bits // 8

    def groups(self, inputs: int) -> int:
        return cdiv(inputs, SPAN) * SPAN // self.group if self.group else 1


class Packed(NamedTuple):
    """A matrix, or one for each expert. All tensors are contiguous."""

    coding: Coding
    inputs: int
    values: Tensor  # [..., outputs, row bytes], uint8
    scales: Tensor  # [..., outputs / height, groups]
    offsets: Tensor | None = None  # as scales
    order: Tensor | None = None  # [..., inputs], int32: the input that each column multiplies
    paired: bool = False  # gate and up rows alternate; scales of whole blocks are the gate's, then the up's

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.inputs)

    def expert(self, index: int) -> "Packed":
        values, scales, offsets, order = self[2:6]
        offsets, order = (None if held is None else held[index] for held in (offsets, order))
        return self._replace(values=values[index], scales=scales[index], offsets=offsets, order=order)


def pack(codes: Tensor, coding: Coding) -> Tensor:
    """[outputs, inputs] with a code in each byte -> [outputs, row bytes]."""
    codes = codes.view(torch.uint8)
    if short := -codes.shape[1] % SPAN:
        codes = torch.nn.functional.pad(codes, (0, short))
    if coding.bits == 8:
        return codes
    first, second, third, fourth = codes.unflatten(1, (-1, 4, SPAN // 4)).unbind(2)
    return torch.stack([first | second << 4, third | fourth << 4], 3).flatten(1)


def decode(codes: Tensor, code: Code) -> Tensor:
    """A code in each byte -> its value, in fp32."""
    if code == "int8":
        return codes.view(torch.int8).float()
    if code == "fp8":  # torch's own conversion is several times slower on a CPU
        table = torch.arange(256, dtype=torch.uint8).view(BYTE_TYPES[code]).float()
    else:
        table = torch.tensor(_HALF_BYTES[code])
    return table.to(codes.device).index_select(0, codes.view(torch.uint8).int().flatten()).view(codes.shape)


def dequantize(weight: Packed) -> Tensor:
    """One matrix as [outputs, inputs] in fp32, its columns in the inputs' own order."""
    coding, inputs, codes, scales, offsets, order, paired = weight
    if coding.bits == 4:
        low, high = codes.unflatten(1, (-1, SPAN // 4, 2)).unbind(3)
        codes = torch.cat([low & 15, low >> 4, high & 15, high >> 4], 2).flatten(1)
    if coding.height > 1:
        row, pair = torch.arange(len(codes), device=codes.device), 1 + paired
        scales = scales[row // (coding.height * pair) + row % pair * (len(scales) // 2)]
    exact = decode(codes, coding.code).unflatten(1, (scales.shape[1], -1)).mul_(scales[:, :, None])
    if offsets is not None:
        exact += offsets[:, :, None]
    exact = exact.flatten(1)[:, :inputs]
    return exact if order is None else exact[:, order.argsort()]


def scales_for(x: Tensor, code: Code) -> Tensor:
    """[..., group] -> [..., 1] in fp32."""
    return x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / LARGEST[code]


def to_bytes(x: Tensor, code: Code, group: int) -> tuple[Tensor, Tensor]:
    """Round x: [rows, inputs] so that each group's largest value is the code's largest.

    Returns codes [rows, inputs] and scales [rows, groups].
    """
    inputs, group = x.shape[1], group or x.shape[1]
    exact = torch.nn.functional.pad(x.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    scales = scales_for(exact, code)
    exact = exact / scales
    codes = (exact.round_() if code == "int8" else exact).to(BYTE_TYPES[code])
    return codes.flatten(1)[:, :inputs], scales[:, :, 0]


def rounded(x: Tensor, coding: Coding) -> Tensor:
    """x: [tokens, inputs], as a product that rounds its inputs sees it, in fp32."""
    codes, scales = to_bytes(x, coding.code, coding.group)
    return codes.float() * scales.repeat_interleave(coding.group or x.shape[1], 1)[:, : x.shape[1]]
