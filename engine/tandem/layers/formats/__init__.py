"""How weights are stored and multiplied. A model never learns which format it has."""

import json
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.formats.at_load import scheme_at_load
from tandem.layers.formats.methods import read_method
from tandem.layers.formats.plain import Format
from tandem.layers.formats.quantized import Quantized
from tandem.weights.checkpoint import fetched_files, stored_tensors
from tandem.weights.names import usual_name
from tandem.weights.sharded import MANIFEST
from tandem.weights.source import SAFETENSORS_INDEX, read_json


class _UsualNames:
    """What quantisers take: the matrices of a model's layers, and not its two ends or its eyes."""

    def __contains__(self, name: object) -> bool:
        return bool(re.search(r"\blayers?\.\d+\.", str(name))) and not re.search("vision|visual", str(name))


def choose_format(folder: Path, settings: EngineSettings) -> Format:
    """Before the weights are in `folder`, it may have to guess which matrices are quantised."""
    raw, wanted = _quantization_config(folder), settings.quantization
    if raw:
        name, scheme_of = read_method(raw, names := _tensor_names(folder))
        if isinstance(names, set) and not any(scheme_of(_matrix_of(tensor)) for tensor in names):
            raise SetupError(
                f"config.json says that the checkpoint is quantised with {name}, but no tensor is"
            )
        if wanted and wanted != name:
            raise SetupError(
                f"the checkpoint is quantised already, with {name}: "
                "leave `engine.quantization` (--quantization) out"
            )
        return Quantized(name, json.dumps(raw, sort_keys=True), scheme_of)
    if not wanted:
        return Format()
    if (folder / MANIFEST).is_file():
        raise SetupError(
            "a sharded checkpoint cannot be quantised at load: use the one that it was made from"
        )
    scheme, usual = scheme_at_load(wanted), _UsualNames()
    return Quantized(f"{wanted} at load", "", lambda name: scheme if name in usual else None)


def _matrix_of(tensor: str) -> str:
    return tensor.removesuffix("_blocks") if tensor.endswith("_blocks") else tensor.rpartition(".")[0]


def _quantization_config(folder: Path) -> Any:
    config = read_json(folder / "config.json")
    text = config.get("text_config")
    return config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))


def _tensor_names(folder: Path) -> Container[str]:
    if (index := folder / SAFETENSORS_INDEX).is_file():
        names = set(read_json(index).get("weight_map", {}))
    elif files := fetched_files(folder):
        names = set(stored_tensors(files))
    else:
        return _UsualNames()
    return names | set(map(usual_name, names)) | {f"model.{name}" for name in names}
