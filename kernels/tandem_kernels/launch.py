"""Programmatic dependent launch: on Hopper, a kernel starts while the one before it still runs.

The invariant of every kernel launched with `overlap(...)`: before `wait_for_inputs` it writes nothing, and
reads only what no overlapped kernel writes (weights, and the step's plan, page tables and positions).
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


@functools.cache
def has_fp8(device: torch.device) -> bool:
    """Whether it converts and multiplies FP8. Ampere does neither."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


@functools.cache
def processors(device: torch.device) -> int:
    """Programs that the device runs side by side. The interpreter pretends to a few."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


@functools.cache
def shared_bytes(device: torch.device) -> int:
    """The most shared memory that one program may have."""
    if device.type != "cuda":
        return 227 << 10
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


@functools.cache
def overlap(device: torch.device) -> dict[str, Any]:
    """Launch arguments for a kernel that has an `OVERLAP` constant."""
    return {"OVERLAP": True, "launch_pdl": True} if is_hopper_or_later(device) else {"OVERLAP": False}


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`. Triton's own costs microseconds a call."""
    return 1 << (n - 1).bit_length()


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask L2 for the 128-byte lines at `pointers`. Safe before the wait: L2 sees later writes."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
