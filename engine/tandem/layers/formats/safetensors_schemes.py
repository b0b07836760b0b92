"""The ways in which quantised safetensors checkpoints store a matrix."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.formats.scheme import Scheme, Stored, fields, tensor_of
from tandem.layers.share import Share
from tandem_kernels.launch import cdiv
from tandem_kernels.quantized.packed import BYTE_TYPES


@dataclass(frozen=True)
class Bytes(Scheme):
    """`weight` in FP8 or INT8, with a scale for the whole, each row, each group or each block."""

    scale_name: str = "weight_scale"  # DeepSeek's `weight_scale_inv` multiplies too, whatever its name says
    divides: bool = False  # GPTQModel's does not

    def source_of_scales(self, matrix: str) -> str:
        return f"{matrix}.{self.scale_name}"

    def codes(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        weight = tensor_of(stored, f"{matrix.name}.weight", BYTE_TYPES[self.code], matrix.shape)
        return weight[rows].view(torch.uint8)

    def scales(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        scales = _by_rows(self, stored, matrix, rows, self.scale_name, None)
        # An infinite one stays so, to be refused.
        return scales.where(scales.isinf(), 1 / scales) if self.divides else scales

    def offsets(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        zeros = _by_rows(self, stored, matrix, rows, "weight_zero_point", torch.int8)
        return -zeros * self.scales(stored, matrix, rows)


def _by_rows(
    scheme: Scheme, stored: Stored, matrix: Share, rows: slice, suffix: str, dtype: torch.dtype | None
) -> Tensor:
    shapes: list[tuple[int, ...]] = [(cdiv(matrix.shape[0], scheme.height), scheme.groups(matrix))]
    if shapes[0] == (matrix.shape[0], 1):
        shapes += [matrix.shape[:1], (), (1,), (1, 1)]
    grid = tensor_of(stored, f"{matrix.name}.{suffix}", dtype, *shapes).reshape(-1, shapes[0][1])
    if len(grid) == 1:
        return grid.float().expand(rows.stop - rows.start, -1)
    if scheme.height == 1:
        return grid[rows].float()
    return grid.float()[torch.arange(rows.start, rows.stop) // scheme.height]


@dataclass(frozen=True)
class _Words(Scheme):
    """Whole numbers from 0 up, packed in words of 32 bits."""

    scale_name: ClassVar[str]
    zero_name: ClassVar[str]
    order_name: ClassVar[str]
    zero_keys: ClassVar[str]  # of config.json, for messages
    order_key: ClassVar[str]

    @property
    def bits(self) -> int:
        return 4 if self.code == "int4" else 8

    def words(self, count: int) -> int:
        return cdiv(count * self.bits, 32)

    def source_of_scales(self, matrix: str) -> str:
        return f"{matrix}.{self.scale_name}"

    def unsigned(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        raise NotImplementedError

    def zeros(self, stored: Stored, matrix: Share) -> Tensor:
        """[groups, outputs]: the number that stands for 0."""
        raise NotImplementedError

    def codes(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        numbers = self.unsigned(stored, matrix, rows)[:, : matrix.shape[1]]
        if rows.start == matrix.rows[0].start:
            self._check_config(stored, matrix)
        return numbers if self.bits == 4 else numbers ^ 128

    def offsets(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        zeros = self.zeros(stored, matrix)[:, rows].t().float()
        return (2 ** (self.bits - 1) - zeros) * self.scales(stored, matrix, rows)

    def group_of_inputs(self, stored: Stored, matrix: Share) -> Tensor:
        return tensor_of(stored, f"{matrix.name}.{self.order_name}", torch.int32, matrix.shape[1:])

    def stores(self, stored: Stored, matrix: Share) -> tuple[bool, bool]:
        """Whether the checkpoint has zeros for the matrix, and an order, whatever the config says."""
        raise NotImplementedError

    def _check_config(self, stored: Stored, matrix: Share) -> None:
        """We hold only what the config calls for, so any other zeros and order must change nothing."""
        zeros, order = self.stores(stored, matrix)
        unheld = zeros and not self.has_offsets
        if unheld and (self.zeros(stored, matrix)[:, : matrix.shape[0]] != 2 ** (self.bits - 1)).any():
            raise SetupError(f"{matrix.name} has zero points: check config.json's {self.zero_keys}")
        if order and not self.ordered and (self.group_of_inputs(stored, matrix).diff() < 0).any():
            raise SetupError(f"{matrix.name} has an activation order: check config.json's {self.order_key}")


@dataclass(frozen=True)
class PackQuantized(_Words):
    """compressed-tensors' `pack-quantized`."""

    scale_name, zero_name, order_name = "weight_scale", "weight_zero_point", "weight_g_idx"
    zero_keys, order_key = "`symmetric`", "`actorder`"

    def stores(self, stored: Stored, matrix: Share) -> tuple[bool, bool]:
        zeros = stored.get(f"{matrix.name}.{self.zero_name}")
        return zeros is not None and zeros.dtype == torch.int32, f"{matrix.name}.{self.order_name}" in stored

    def unsigned(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        shape = matrix.shape[0], self.words(matrix.shape[1])
        return fields(tensor_of(stored, f"{matrix.name}.weight_packed", torch.int32, shape)[rows], self.bits)

    def scales(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        return _by_rows(self, stored, matrix, rows, self.scale_name, None)

    def zeros(self, stored: Stored, matrix: Share) -> Tensor:
        shape = self.words(matrix.shape[0]), self.groups(matrix)
        return fields(tensor_of(stored, f"{matrix.name}.{self.zero_name}", torch.int32, shape).t(), self.bits)


@dataclass(frozen=True)
class _Transposed(_Words):
    """GPTQ and AWQ store inputs first."""

    scale_name, zero_name, order_name = "scales", "qzeros", "g_idx"
    zero_keys, order_key = "`sym` and `checkpoint_format`", "`desc_act`"

    def stores(self, stored: Stored, matrix: Share) -> tuple[bool, bool]:
        return True, bool(self.group) and f"{matrix.name}.{self.order_name}" in stored

    def scales(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        shape = self.groups(matrix), matrix.shape[0]
        return tensor_of(stored, self.source_of_scales(matrix.name), None, shape)[:, rows].t().float()

    def words_of_zeros(self, stored: Stored, matrix: Share) -> Tensor:
        shape = self.groups(matrix), self.words(matrix.shape[0])
        return tensor_of(stored, f"{matrix.name}.{self.zero_name}", torch.int32, shape)


@dataclass(frozen=True)
class Gptq(_Transposed):
    zero_shortfall: int = 1  # the first version of the format stores each zero less 1

    def unsigned(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        shape = self.words(matrix.shape[1]), matrix.shape[0]
        words = tensor_of(stored, f"{matrix.name}.qweight", torch.int32, shape)
        return fields(words[:, rows].t(), self.bits)

    def zeros(self, stored: Stored, matrix: Share) -> Tensor:
        # By whole words, as GPTQModel subtracts: a zero of 0 has borrowed from its neighbour.
        ones = 0x11111111 if self.bits == 4 else 0x01010101
        return fields(self.words_of_zeros(stored, matrix) + ones * self.zero_shortfall, self.bits)


@dataclass(frozen=True)
class Awq(_Transposed):
    """AutoAWQ's GEMM layout. A word holds eight outputs of one input: the even ones, then the odd ones."""

    def unsigned(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        shape = matrix.shape[1], self.words(matrix.shape[0])
        words = tensor_of(stored, f"{matrix.name}.qweight", torch.int32, shape)
        numbers = _in_turn(fields(words[:, rows.start // 8 : cdiv(rows.stop, 8)], 4))
        return numbers.t()[rows.start % 8 :][: rows.stop - rows.start]

    def zeros(self, stored: Stored, matrix: Share) -> Tensor:
        return _in_turn(fields(self.words_of_zeros(stored, matrix), 4))


def _in_turn(numbers: Tensor) -> Tensor:
    return numbers.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """As gpt-oss has it: blocks of 32 in e2m1, each with a power of two. Its NaN, 255, reads as infinite."""

    def source_of_scales(self, matrix: str) -> str:
        return f"{matrix}_scales"

    def codes(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        shape = matrix.shape[0], self.groups(matrix), 16
        return fields(tensor_of(stored, f"{matrix.name}_blocks", torch.uint8, shape)[rows].flatten(1), 4)

    def scales(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        shape = matrix.shape[0], self.groups(matrix)
        return (tensor_of(stored, f"{matrix.name}_scales", torch.uint8, shape)[rows].float() - 127).exp2()
