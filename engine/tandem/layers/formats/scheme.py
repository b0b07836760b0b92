"""How a checkpoint stores one matrix. Each scheme reads it as codes, scales and offsets, some rows at a time.

Every tensor's type and shape is checked before it is believed: a wrong guess would give fluent nonsense.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.share import Share
from tandem_kernels.launch import cdiv
from tandem_kernels.quantized.packed import Code

Stored = Mapping[str, Tensor]


@dataclass(frozen=True)
class Scheme:
    """A weight is `value * scale + offset`, with values coded as `Packed` has them."""

    code: Code
    group: int = 0  # inputs that share a scale; 0 for all
    height: int = 1  # outputs that share a scale
    has_offsets: bool = False
    ordered: bool = False  # a group's inputs are not neighbours
    rounds: bool = False  # it was made for inputs that are rounded to the same 8 bits
    at_load: ClassVar[bool] = False  # the checkpoint has the exact weights

    def source_of_scales(self, matrix: str) -> str:
        """The tensor that holds a matrix's scales, or that they are worked out from."""
        return f"{matrix}.weight"

    def codes(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        """[rows, all inputs], a code in each byte."""
        raise NotImplementedError

    def scales(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        """[rows, all groups] in fp32."""
        raise NotImplementedError

    def offsets(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        """As `scales`, if it has any."""
        raise NotImplementedError

    def group_of_inputs(self, stored: Stored, matrix: Share) -> Tensor:
        """[all inputs], if it is ordered."""
        raise NotImplementedError

    def order(self, stored: Stored, matrix: Share) -> Tensor:
        """The inputs, group by group."""
        groups, order = self.group_of_inputs(stored, matrix).sort(stable=True)
        if not groups.long().equal(torch.arange(len(groups)) // self.group):
            raise SetupError(f"the activation order of {matrix.name} does not make groups of {self.group}")
        return order

    def groups(self, matrix: Share) -> int:
        return cdiv(matrix.shape[1], self.group) if self.group else 1


def tensor_of(stored: Stored, name: str, dtype: torch.dtype | None, *shapes: Sequence[int]) -> Tensor:
    """With one of the shapes. No `dtype` stands for any floating type."""
    if name not in stored:
        raise SetupError(f"the checkpoint lacks the tensor {name}, which its quantisation calls for")
    found = stored[name]
    right_type = found.dtype == dtype if dtype else found.is_floating_point()
    if not right_type or list(found.shape) not in map(list, shapes):
        raise SetupError(
            f"the checkpoint's {name} is {found.dtype} {list(found.shape)}, "
            f"but its config.json calls for {dtype or 'floats'} {list(shapes[0])}"
        )
    return found


def fields(packed: Tensor, bits: int) -> Tensor:
    """[..., n] of any integer type -> its fields of 4 or 8 bits from the low end up, each in a byte."""
    raw = packed.reshape(-1).contiguous().view(torch.uint8).view(*packed.shape[:-1], -1)
    return raw if bits == 8 else torch.stack([raw & 15, raw >> 4], -1).flatten(-2)
