"""The folder that holds compiled kernels and tuning results."""

import os
import sysconfig
import tempfile
from pathlib import Path

from tandem.config.errors import SetupError


def use_kernel_cache(folder: str | None) -> Path:
    """Point Triton and FlashInfer at `folder`, or the default. Call it before FlashInfer is imported."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tandem")
    path = (Path(folder) if folder else default).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise SetupError(
            f"cannot write in {path} ({error.strerror}): set `engine.kernelCache` (--kernel-cache)"
        ) from None
    os.environ["TRITON_CACHE_DIR"] = str(path / "triton")
    os.environ["FLASHINFER_WORKSPACE_BASE"] = str(path / "flashinfer")
    # FlashInfer runs `ninja`, which pip put beside this Python, in an environment that may not be activated.
    search, scripts = os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")
    if scripts not in search.split(os.pathsep):
        os.environ["PATH"] = search + os.pathsep + scripts
    return path
