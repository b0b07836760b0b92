"""An EAGLE head's config and tensors, as its authors, SpecForge and speculators publish them."""

from pathlib import Path
from typing import Any

from torch import Tensor

from tandem.config.errors import SetupError
from tandem.weights.checkpoint import stored_tensors, weight_files
from tandem.weights.source import model_folder, read_json


def read_eagle_config(folder: Path, target_layers: int) -> Any:
    """A Llama's, with `taps`: the layers of the target whose inputs an EAGLE-3 head reads."""
    from transformers import LlamaConfig

    raw = read_json(folder / "config.json")
    try:
        fields = raw | (raw.get("transformer_layer_config") or {})
        config: Any = LlamaConfig(**{name: value for name, value in fields.items() if name != "model_type"})
        after = (raw.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids") or ()
        taps = raw.get("eagle_aux_hidden_state_layer_ids") or [layer + 1 for layer in after]
        config.taps = tuple(map(int, taps or (2, target_layers // 2, target_layers - 3)))
        config.draft_vocab_size = int(raw.get("draft_vocab_size") or config.vocab_size)
    except Exception as error:  # transformers has no one type for a bad config
        raise SetupError(f"cannot use {folder / 'config.json'}: {' '.join(str(error).split())}") from None
    if config.num_hidden_layers != 1:
        raise SetupError(
            f"the draft model has {config.num_hidden_layers} layers, and an EAGLE head has one: "
            "for a small language model, set `engine.speculate: draft` (--speculate draft)"
        )
    slides = fields.get("sliding_window") and fields.get("use_sliding_window", True)
    if slides or fields.get("norm_output"):
        raise SetupError(
            f"an EAGLE head with {'sliding_window' if slides else 'norm_output'} is not supported"
        )
    return config


def eagle_tensors(name: str) -> dict[str, Tensor]:
    return stored_tensors(weight_files(model_folder(name, weights=True)))
