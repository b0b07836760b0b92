"""Which part of a checkpoint's matrix a rank holds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.weights.checkpoint import stored_tensor


class ShardingError(SetupError):
    """The model cannot be cut so. The loader adds the sizes that would work."""


class Share(NamedTuple):
    name: str  # in the checkpoint, without ".weight"
    shape: tuple[int, int]  # outputs and inputs of the whole matrix
    rows: tuple[range, ...]  # one for each matrix that is stacked in it
    columns: range

    @property
    def outputs(self) -> int:
        return sum(map(len, self.rows))

    @property
    def is_whole(self) -> bool:
        return (self.outputs, len(self.columns)) == self.shape

    def take_rows(self, whole: Tensor) -> Tensor:
        """[all outputs, ...] -> [outputs, ...]."""
        pieces = [whole[rows.start : rows.stop] for rows in self.rows]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def weight(self, stored: Mapping[str, Tensor]) -> Tensor:
        whole = stored_tensor(stored, f"{self.name}.weight", self.shape)
        return self.take_rows(whole[:, self.columns.start : self.columns.stop])

    def bias(self, stored: Mapping[str, Tensor]) -> Tensor:
        return self.take_rows(stored_tensor(stored, f"{self.name}.bias", self.shape[:1]))


def places(joined: Tensor, shares: Sequence[Share], gated: object) -> Sequence[Tensor]:
    """Each share's rows in `joined`: [outputs of all, ...]. Gate and up rows alternate.

    Where one matrix stacks gate and up, its place is [2, outputs / 2, ...].
    """
    if not gated:
        return joined.split([share.outputs for share in shares])
    if len(shares) == 1:
        return [joined.unflatten(0, (-1, 2)).transpose(0, 1)]
    return joined[0::2], joined[1::2]


def even_part(count: int, parts: int, index: int) -> range:
    """Parts differ by at most one."""
    return range(count * index // parts, count * (index + 1) // parts)
