"""Build and tune a model's GPU kernels ahead of time, into the kernel cache."""

import argparse
import importlib.util
import logging
import os
import re

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.config.flags import add_flags, from_flags
from tandem.runner.kernel_cache import use_kernel_cache

log = logging.getLogger("tandem.warmup")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tandem warmup", description=__doc__, allow_abbrev=False)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", metavar="MODEL", nargs="?", help="A hub id or a folder. Needs the GPU.")
    what.add_argument(
        "--arch",
        help="With no model or GPU: build FlashInfer's kernels for a GPU generation such as 9.0a.",
    )
    add_flags(parser, EngineSettings, "engine")
    args = parser.parse_args(argv)
    settings = from_flags(EngineSettings, args)
    if not importlib.util.find_spec("torch"):
        raise SetupError("warmup needs torch: install Tandem's gpu extra")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tandem").setLevel(logging.INFO)
    if args.model is not None:
        _start_once(args.model, settings)
    else:
        _build_for(args.arch, settings)
    log.info("the kernels are in %s", use_kernel_cache(settings.kernel_cache))
    return 0


def _start_once(model: str, settings: EngineSettings) -> None:
    """Starting a runner builds and tunes all that a worker will need."""
    from rich.console import Console

    from tandem.runner.build import load_runner
    from tandem.runner.load import choose_device

    if choose_device(settings).type != "cuda":
        raise SetupError("there are no kernels to build for a CPU: run this on a GPU, or give --arch")
    with Console(stderr=True).status("starting") as status:
        load_runner(model, settings, status.update)


def _build_for(arch: str, settings: EngineSettings) -> None:
    if not re.fullmatch(r"\d+\.\d[af]?", arch):
        raise SetupError(f"--arch {arch!r} is no compute capability: write it as 9.0a or 8.0")
    if not importlib.util.find_spec("flashinfer"):
        raise SetupError("FlashInfer is not installed: install Tandem's gpu extra")
    use_kernel_cache(settings.kernel_cache)
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = arch

    import torch

    from tandem.layers.backends import flashinfer

    dtype = torch.float16 if settings.dtype == "float16" else torch.bfloat16
    log.info("building FlashInfer for %s, which takes minutes", arch)
    try:
        flashinfer.build(int(arch.partition(".")[0]), [dtype], [64, 128])
    except RuntimeError as error:
        raise SetupError(f"FlashInfer did not build, which needs the CUDA toolkit: {error}") from None
