"""The folder that holds compiled kernels and tuning results."""

import os
from pathlib import Path

from tandem.config.errors import SetupError


def use_kernel_cache(folder: str | None) -> Path:
    """Point Triton and FlashInfer at `folder`, or the default. Call it before FlashInfer is imported."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tandem")
    path = (Path(folder) if folder else default).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"cannot make the folder {path} ({error.strerror}): set `engine.kernelCache` (--kernel-cache)"
        ) from None
    os.environ["TRITON_CACHE_DIR"] = str(path / "triton")
    os.environ["FLASHINFER_WORKSPACE_BASE"] = str(path / "flashinfer")
    return path
