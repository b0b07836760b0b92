"""The kernels that a model runs on, chosen once at load time: Triton's, or their plain-torch references."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tandem_kernels import matmul, rope, rows, sampling


class Suite(NamedTuple):
    matmul: Callable[..., Tensor]
    rope_and_store: Callable[..., None]
    write_runs: Callable[..., None]
    gather_inputs: Callable[..., None]
    sample: Callable[..., None]


TRITON = Suite(matmul.matmul, rope.rope_and_store, rows.write_runs, rows.gather_inputs, sampling.sample)
TORCH = Suite(
    matmul.matmul_reference,
    rope.rope_and_store_reference,
    rows.write_runs_reference,
    rows.gather_inputs_reference,
    sampling.sample_reference,
)
