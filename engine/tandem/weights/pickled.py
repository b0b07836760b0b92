"""Tensors that `torch.save` wrote. With `weights_only`, torch builds them and calls nothing else."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from tandem.config.errors import SetupError


def pickled_tensors(file: Path) -> dict[str, Tensor]:
    """Mapped, unless the file has the format from before torch 1.6, which can only be read whole."""
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        tensors = None
    except Exception as error:  # torch has no one type for a broken file
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(f"cannot read {file} ({cause}): copy or fetch it again") from None
    if not (isinstance(tensors, dict) and all(map(_is_plain, tensors.values()))):
        raise SetupError(
            f"{file} holds something other than tensors as `torch.save` writes them, which Tandem does not "
            "unpickle: fetch it again, or save the weights as safetensors"
        )
    return {str(name): _dense(tensor.detach()) for name, tensor in tensors.items()}


def _dense(tensor: Tensor) -> Tensor:
    """A single value counts as contiguous whatever its stride, but could not be viewed as bytes."""
    is_dense = tensor.is_contiguous() and tensor.numel() > 1
    return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
