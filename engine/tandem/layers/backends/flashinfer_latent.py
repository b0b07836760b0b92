"""FlashInfer for the expanded form of latent attention. Its call for one request needs no plan."""

from functools import partial

import torch
from torch import Tensor

from tandem.layers.backends.flashinfer import DTYPES, generation
from tandem.layers.backends.latent import TRITON_PIECES, Pieces
from tandem.layers.latent import LatentShape
from tandem_kernels.latent_expanded import attend_piece_reference

KEY, VALUE = 192, 128  # DeepSeek's, and the only unequal widths that it has a kernel for


def obstacle(shape: LatentShape, dtype: torch.dtype) -> str | None:
    if dtype in DTYPES and (shape.plain + shape.turned, shape.value) == (KEY, VALUE):
        return None
    return f"it has no kernel for {dtype}, keys of {shape.plain + shape.turned} and values of {shape.value}"


def pieces(capability: int, shape: LatentShape, dtype: torch.dtype, device: torch.device) -> Pieces:
    """The first call builds the kernel, so one is made here. It raises unless the result is right."""
    attend, generator = partial(_attend_piece, generation(capability)), torch.Generator().manual_seed(0)
    q, expanded, turned = (
        torch.randn(size, generator=generator).to(device, dtype)
        for size in ((40, shape.heads, KEY), (100, shape.heads, shape.plain + VALUE), (100, shape.turned))
    )
    trial = q, expanded, turned, 0.1, True
    for found, exact in zip(attend(*trial), attend_piece_reference(*trial), strict=True):
        if not torch.allclose(found.float(), exact.float(), rtol=0.02, atol=0.05):
            raise RuntimeError("a trial gave wrong results")
    return TRITON_PIECES._replace(attend=attend)


def _attend_piece(
    backend: str, q: Tensor, expanded: Tensor, turned: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """As `attend_piece_reference`. FlashInfer too aligns its mask at the end, and gives logs to base 2."""
    from flashinfer import single_prefill_with_kv_cache

    plain, v = expanded.split([KEY - turned.shape[1], VALUE], dim=2)
    k = torch.cat([plain, turned[:, None].expand(-1, q.shape[1], -1)], dim=2)
    return single_prefill_with_kv_cache(
        q, k, v, causal=causal, sm_scale=scale, backend=backend, return_lse=True
    )
