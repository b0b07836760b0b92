"""Schemes that round an unquantised checkpoint as it is read.

Scales come from whole rows or groups, whichever part a rank keeps, so every sharding gets the same weights.
"""

import importlib.util
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.formats.scheme import Scheme, Stored
from tandem.layers.share import Share
from tandem.weights.checkpoint import stored_tensor
from tandem_kernels.quantized.packed import scales_for, to_bytes


def _exact(stored: Stored, matrix: Share, rows: slice) -> Tensor:
    return stored_tensor(stored, f"{matrix.name}.weight", matrix.shape)[rows]


@dataclass(frozen=True)
class Fp8(Scheme):
    """One scale a row: unlike blocks, that leaves the matrix instructions uninterrupted."""

    at_load = True

    def codes(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        return to_bytes(_exact(stored, matrix, rows), "fp8", 0)[0].view(torch.uint8)

    def scales(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        return scales_for(_exact(stored, matrix, rows), "fp8")


@dataclass(frozen=True)
class Torchao(Scheme):
    """torchao chooses the scales and rounds. Our kernels multiply, since its own fuse nothing."""

    at_load = True

    def codes(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        from torchao.quantization import quantize_affine

        exact = self._in_groups(stored, matrix, rows).float()
        numbers = quantize_affine(
            exact, (1, 1, exact.shape[2]), *self._chosen(exact), torch.int8, *self._range
        )
        numbers = numbers.flatten(1)[:, : matrix.shape[1]]
        return (numbers + 8 if self.code == "int4" else numbers).view(torch.uint8)

    def scales(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        return self._chosen(self._in_groups(stored, matrix, rows))[0]

    def offsets(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        scales, zeros = self._chosen(self._in_groups(stored, matrix, rows))
        return -zeros.float() * scales

    @property
    def _range(self) -> tuple[int, int]:
        return (-8, 7) if self.code == "int4" else (-128, 127)

    def _in_groups(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        exact, group = _exact(stored, matrix, rows), self.group or matrix.shape[1]
        if short := -matrix.shape[1] % group:
            exact = torch.nn.functional.pad(exact, (0, short))
        return exact.unflatten(1, (-1, group))

    def _chosen(self, exact: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and zeros, [rows, groups]. They depend only on each group's ends."""
        from torchao.quantization import MappingType, choose_qparams_affine

        ends = torch.stack([exact.amin(2), exact.amax(2)], 2).float()
        mapping = MappingType.ASYMMETRIC if self.has_offsets else MappingType.SYMMETRIC
        scales, zeros = choose_qparams_affine(ends, mapping, (1, 1, 2), torch.int8, *self._range)
        return scales.view(len(exact), -1), zeros.view(len(exact), -1)


def scheme_at_load(name: str) -> Scheme:
    """For a value of `engine.quantization`."""
    if name == "fp8":
        return Fp8("fp8", rounds=True)
    if not importlib.util.find_spec("torchao"):
        raise SetupError(f"quantising to {name} needs torchao: install Tandem's torchao extra, or use fp8")
    importlib.import_module("torchao.quantization")  # now, and not on eight threads at once
    return Torchao("int8") if name == "int8" else Torchao("int4", 128, has_offsets=True)
