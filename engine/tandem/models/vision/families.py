"""Which encoder and language model a checkpoint with pictures is made of."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.models.base import Model
from tandem.models.decoder import Decoder
from tandem.models.pooled import Pooled, PooledMaker, Pooler
from tandem.models.vision import tiles
from tandem.models.vision.base import Encoder
from tandem.models.vision.clip import Clip
from tandem.models.vision.mrope import MRope
from tandem.models.vision.qwen import Qwen
from tandem.models.vision.seeing import Seeing
from tandem.protocol.options import Abilities

Make = Callable[[Any, int, Parts], Model]

# By model type. `api.media.families` has what a router needs to know of each.
ENCODERS: dict[str, Callable[[Any, Parts], Encoder]] = {
    "idefics3": tiles.SmolVlm,
    "smolvlm": tiles.SmolVlm,
    "qwen2_vl": Qwen,
    "qwen2_5_vl": Qwen,
    "llava": tiles.Llava,
    "llava_next": tiles.Llava,
    "llava_onevision": tiles.Llava,
    "gemma3": tiles.Gemma3,
}
VISION_TYPES = (*ENCODERS, "clip")
LANGUAGES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen2_vl_text": "Qwen2",
    "qwen2_5_vl_text": "Qwen2",
    "gemma3_text": "Gemma3",
}


def vision_model(config: Any, folder: Path, generators: Mapping[str, Make]) -> tuple[Make | PooledMaker, Any]:
    """For one of `VISION_TYPES`: its maker, and the config to load it by, which is its language model's."""
    if config.model_type == "clip":
        return _ClipMaker(None, False, folder), config
    text = config.text_config
    if text.model_type not in LANGUAGES:
        raise SetupError(
            f"{config.model_type} with the language model {text.model_type} is not supported; "
            f"these are: {', '.join(LANGUAGES)}"
        )
    text.dtype = config.dtype or text.dtype
    # Checkpoints say so in either place. The loader unties one that has a head of its own.
    text.tie_word_embeddings = any(getattr(one, "tie_word_embeddings", False) for one in (config, text))
    if quantised := getattr(config, "quantization_config", None):
        text.quantization_config = quantised
    return partial(_seeing, config, generators[f"{LANGUAGES[text.model_type]}ForCausalLM"]), text


def _seeing(whole: Any, make: Make, text: Any, context: int, parts: Parts) -> Seeing:
    language, encoder = make(text, context, parts), ENCODERS[whole.model_type](whole, parts)
    assert isinstance(language, Decoder)
    mrope = MRope(whole, encoder.sight, context, parts.device) if isinstance(encoder, Qwen) else None
    return Seeing(language, encoder, mrope)


class _ClipMaker(PooledMaker):
    def __call__(self, config: Any, context: int, parts: Parts) -> Pooled:
        clip = Clip(config, parts)
        abilities = Abilities("embed", encoder=True, width=clip.width, sight=clip.sight)
        return Pooled(clip, Pooler("cls", partial(torch.nn.functional.normalize, dim=1), abilities))

    def context_limit(self, config: Any) -> int:
        return int(config.text_config.max_position_embeddings)
