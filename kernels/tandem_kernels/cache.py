"""One layer of the pool of pages: [pages, 2, kv heads, rows, head_dim], keys and then values.

In the model's type, a row is a token. An FP8 cache is uint8: a row of e4m3 codes for each token, and then a
byte for each token, in as many more rows as that takes. The byte is the exponent of a power of two that
scales the row. e4m3 has an exponent of its own, so a finer scale would gain nothing, and with this one
decoding is exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import cdiv
from tandem_kernels.quantized.packed import decode

HEADROOM = tl.constexpr(7)  # a row's largest code lies from 2^7 to 2^8, and e4m3 ends at 448


def fp8_rows(page_size: int, head_dim: int) -> int:
    return page_size + cdiv(page_size, head_dim)


def is_fp8(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def page_tokens(cache: Tensor) -> int:
    """An FP8 page's is a power of two."""
    rows = cache.shape[3]
    return 1 << rows.bit_length() - 1 if is_fp8(cache) else rows


def read_pages(cache: Tensor, pages: Tensor, dtype: torch.dtype) -> Tensor:
    """The tokens of these pages, one after another: [2, kv heads, tokens, head_dim]."""
    held, size = cache[pages], page_tokens(cache)
    if is_fp8(cache):
        exponents = held[:, :, :, size:].flatten(3)[..., :size, None]
        held = (decode(held[:, :, :, :size], "fp8") * _power(exponents.int())).to(dtype)
    return held.permute(1, 2, 0, 3, 4).flatten(2, 3)


def write_slots(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """slots: [tokens], each page * page_size + offset. values: [tokens, 2, kv heads, head_dim]."""
    size, head_dim = page_tokens(cache), cache.shape[4]
    page, offset = slots // size, slots % size
    if is_fp8(cache):
        largest = values.float().abs().amax(dim=3)
        exponents = ((largest.view(torch.int32) >> 23) - HEADROOM.value).clamp(min=1)
        cache[page, :, :, size + offset // head_dim, offset % head_dim] = exponents.to(torch.uint8)
        values = (values.float() / _power(exponents)[..., None]).to(torch.float8_e4m3fn).view(torch.uint8)
    cache[page, :, :, offset] = values


def copy_slots(pool: Tensor, sources: Tensor, targets: Tensor) -> None:
    """In every layer of the pool: [pages, layers, planes, kv heads, rows, width]. Both are [tokens]."""
    size = page_tokens(pool[:, 0])
    rows = [pool[..., :size, :], *([pool[..., size:, :].flatten(4)] if is_fp8(pool) else [])]
    for held in rows:
        held[targets // size, :, :, :, targets % size] = held[sources // size, :, :, :, sources % size]


def _power(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32)


@triton.jit
def exponent_for(largest: tl.tensor) -> tl.tensor:
    """From a row's largest magnitude in fp32."""
    return tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - HEADROOM, 1)


@triton.jit
def to_codes(values: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Rounds fp32 to the nearest, ties to even. In integers, since Ampere has no such conversion."""
    scaled = tl.abs(values) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    bits = scaled.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    tiny = (scaled + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last bit is worth 2^-9
    sign = values.to(tl.int32, bitcast=True) >> 24 & 128
    return (tl.where(scaled < 2.0**-6, tiny, normal) | sign).to(tl.uint8)


@triton.jit
def from_codes(codes: tl.tensor, exponents: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """codes: [tokens, width]; exponents: [tokens] -> fp32. NATIVE: the device converts FP8 itself."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True) * 256.0
    return values.to(tl.float32) * (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)[:, None]
