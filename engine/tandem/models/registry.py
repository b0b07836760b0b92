"""Which code runs a checkpoint."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.models import mixtures
from tandem.models.base import Model
from tandem.models.deepseek import deepseek, minicpm3
from tandem.models.gpt_oss import gpt_oss
from tandem.models.llama import Family, Llama, Mlp
from tandem.models.llama4 import llama4, llama4_within
from tandem.models.pooled import ENCODER_ARCHITECTURES, PooledMaker, find_pooled
from tandem.models.vision.families import VISION_TYPES, vision_model
from tandem.weights.source import read_json

Make = Callable[[Any, int, Parts], Model]  # from transformers' config and the longest request

_GEMMA = Family(
    gemma=True,
    after_attention="post_attention_layernorm",
    before_feed_forward="pre_feedforward_layernorm",
    feed_forward=partial(Mlp, after="post_feedforward_layernorm"),
)
_GLM = Family(out_bias=False, windows=False, turns_neighbours=True, feed_forward=partial(Mlp, stacked=True))
FAMILIES = {
    "Llama": Family(windows=False),
    "Mistral": Family(),
    "Qwen2": Family(qkv_bias=True, out_bias=False),
    "Qwen3": Family(qk_norm=True),
    "Gemma2": _GEMMA,
    "Gemma3": _GEMMA._replace(qk_norm=True),
    "Phi3": Family(stacked_qkv=True, feed_forward=partial(Mlp, stacked=True)),
    "Glm": _GLM,  # GLM-4 before its 0414 release
    "Glm4": _GLM._replace(
        after_attention="post_self_attn_layernorm",
        feed_forward=partial(Mlp, stacked=True, after="post_mlp_layernorm"),
    ),
    "Qwen2Moe": Family(qkv_bias=True, out_bias=False, feed_forward=mixtures.qwen),
    "Qwen3Moe": Family(qk_norm=True, feed_forward=mixtures.qwen),
    "Mixtral": Family(feed_forward=mixtures.mixtral),
    "GraniteMoe": Family(windows=False, feed_forward=mixtures.granite),
}
ARCHITECTURES: dict[str, Make] = {
    f"{name}ForCausalLM": partial(Llama, family=family) for name, family in FAMILIES.items()
} | {
    "DeepseekV2ForCausalLM": deepseek,
    "DeepseekV3ForCausalLM": deepseek,
    "MiniCPM3ForCausalLM": minicpm3,
    "GptOssForCausalLM": gpt_oss,
    "Llama4ForCausalLM": llama4,
}


def read_config(folder: Path, trust_remote_code: bool = False) -> tuple[Make | PooledMaker, Any]:
    """The model's code and its config. A checkpoint that cannot run is refused here, before its weights."""
    raw = read_json(folder / "config.json")
    if raw.get("model_type") in VISION_TYPES:
        return vision_model(_config(folder), folder, ARCHITECTURES)
    if raw.get("model_type") == "llama4":
        return llama4_within, _text_config(_config(folder))
    # Among generating models transformers goes by the type, whichever of them the config names.
    kind = str(raw.get("model_type", "none given"))
    of_kind = [name for name in ARCHITECTURES if _names_type(name, kind)]
    names = [str(name) for name in raw.get("architectures") or [kind]]
    by_type = names[0] == kind or _names_type(names[0], kind)
    if names[0] in ARCHITECTURES:
        names = of_kind or [_class_of_type(kind) or names[0]]
    elif by_type:
        names = of_kind or names
    found = (find_pooled(name, folder, ARCHITECTURES) or ARCHITECTURES.get(name) for name in names)
    make = next(filter(None, found), None)
    if make is None:
        from tandem.models.fallback.maker import find_fallback  # it imports transformers' models: seconds

        if fallback := find_fallback(names[0], by_type, raw, folder, trust_remote_code):
            return fallback
        raise SetupError(
            f"the architecture {names[0]} is not supported; these are: {', '.join(ARCHITECTURES)}, "
            f"their embedders and classifiers, {', '.join(ENCODER_ARCHITECTURES)}, "
            f"the models that see of the types {', '.join(VISION_TYPES)}, "
            "and transformers' other causal language models with standard attention"
        )
    return make, _config(folder)


def _names_type(architecture: str, kind: str) -> bool:
    """In any spelling: checkpoints keep the one that they had before transformers took their model in."""
    wanted = f"{kind.removesuffix('_text')}ForCausalLM"
    return architecture.replace("_", "").lower() == wanted.replace("_", "").lower()


def _class_of_type(kind: str) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)


def _config(folder: Path) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    raw = read_json(folder / "config.json")
    if "auto_map" in raw and (kind := str(raw.get("model_type"))) not in CONFIG_MAPPING:
        raise SetupError(
            f"transformers does not know the model type {kind!r} in {folder / 'config.json'}, and a native "
            "family never runs a checkpoint's code: if the model is that family's, give it the family's type"
        )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers has no one type for a bad config
        raise SetupError(f"cannot use {folder / 'config.json'}: {' '.join(str(error).split())}") from None


def _text_config(config: Any) -> Any:
    """The language model's part of a config, with what is only said of the whole."""
    text = config.text_config
    text.dtype = text.dtype or config.dtype
    if quantised := getattr(config, "quantization_config", None):
        text.quantization_config = quantised
    return text
