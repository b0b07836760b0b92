"""From the `model` that a user names to a folder on this machine. Routers use it too: no torch."""

import glob
import json
from pathlib import Path
from typing import Any

from tandem.config.errors import SetupError

TEXT_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.py", "merges.txt", "vocab.txt"]
SAFETENSORS, SAFETENSORS_INDEX = "model*.safetensors", "model.safetensors.index.json"
PICKLE, PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
# Copies for other runtimes, which some repositories keep in subfolders.
OTHER_FILES = ["onnx/*", "original/*", "openvino/*", "coreml/*", "runs/*"]


def model_folder(model: str, weights: bool) -> Path:
    """The folder that holds `model`, fetched from the hub if need be. Without `weights`, it may lack them."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if model.lower().endswith(".gguf") and (folder.is_file() or model.count("/") > 1):
            return _gguf_folder(model, folder)
        if folder.is_file():
            raise SetupError(f"model {model!r} is a file: name the folder that holds it and its config.json")
        if model.startswith(("/", ".", "~")):
            raise SetupError(f"model folder {model!r} does not exist")
        folder = _download_weights(model) if weights else _download(model, TEXT_FILES)
    if not (folder / "config.json").is_file():
        raise SetupError(
            f"model {model!r} has no config.json: Tandem reads checkpoints in transformers' format, "
            f"or one GGUF file, named as {model.rstrip('/')}/FILE.gguf"
        )
    return folder


def _gguf_folder(model: str, file: Path) -> Path:
    """From a path, or from OWNER/NAME/FILE on the hub. Routers need it too, for its tokenizer."""
    from tandem.weights.gguf.folder import folder_for

    if not file.is_file() and not model.startswith(("/", ".", "~")):
        owner, name, inside = model.split("/", 2)
        file = _download(f"{owner}/{name}", [glob.escape(inside)]) / inside
    if not file.is_file():
        raise SetupError(f"model file {model!r} does not exist")
    return folder_for(file)


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"cannot read {path}: it holds no JSON object")
    return content


def indexed_files(index: Path) -> list[str]:
    return sorted(set(read_json(index).get("weight_map", {}).values()))


def tokenizer_json(folder: Path) -> str:
    """The text of its tokenizer.json, or what transformers makes of its other files."""
    if (folder / "tokenizer.json").is_file():
        return (folder / "tokenizer.json").read_text("utf-8")
    from transformers import AutoTokenizer

    return str(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.to_str())


def _download_weights(model: str) -> Path:
    """In one format only, since many repositories have the same weights in several."""
    folder = _download(model, [*TEXT_FILES, SAFETENSORS])
    if any(folder.glob(SAFETENSORS)) or (folder / SAFETENSORS_INDEX).is_file():
        return folder
    folder = _download(model, [*TEXT_FILES, PICKLE])
    if (folder / PICKLE).is_file() or not (folder / PICKLE_INDEX).is_file():
        return folder
    return _download(model, [*TEXT_FILES, *map(glob.escape, indexed_files(folder / PICKLE_INDEX))])


def _download(model: str, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=files, ignore_patterns=OTHER_FILES))
    except errors.HFValidationError:
        problem = "is neither a folder nor a hub id such as Qwen/Qwen3-8B"
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on the hub, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "was not found, as a folder or on the hub: check the name, or set HF_TOKEN if it is private"
    except OSError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = f"was not found as a folder, and could not be fetched from the hub: {cause}"
    raise SetupError(f"model {model!r} {problem}")
