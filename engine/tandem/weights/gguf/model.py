"""What a GGUF header says of its model, in transformers' words: the config, and the tensors' names."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from tandem.weights.gguf.header import Entry, Header

_FAMILIES = {  # transformers' model type and class
    "llama": ("llama", "Llama"),
    "qwen2": ("qwen2", "Qwen2"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe"),
}
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_ROPE_FACTORS = "rope_freqs.weight"
_USUAL_SCALING = {  # any other value would change the angles in a way that is not followed here
    "alpha": 0,
    "attn_factor": 1,
    "yarn_attn_factor": 1,
    "yarn_beta_fast": 32,
    "yarn_beta_slow": 1,
    "yarn_ext_factor": -1,
    "yarn_log_multiplier": 0,
}


def named_tensors(header: Header) -> dict[str, Entry]:
    """Each expert is a tensor of its own. Raises `ValueError` for one that the model has no place for."""
    named = {}
    for name, entry in header.tensors.items():
        found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        layer, part, suffix = found.groups() if found else (None, "", "")
        if part in _ENDS and layer is None:
            named[f"{_ENDS[part]}.{suffix}"] = entry
        elif part in _IN_LAYER and layer is not None:
            ours = f"model.layers.{layer}.{_IN_LAYER[part]}.{suffix}"
            if "{}" in ours and len(entry.shape) == 3:
                one = entry._replace(shape=entry.shape[1:])
                named |= {
                    ours.format(i): one._replace(start=one.start + i * one.size)
                    for i in range(entry.shape[0])
                }
            else:
                named[ours] = entry
        elif name != _ROPE_FACTORS:
            raise ValueError(f"it has the tensor {name:.80}, which is not supported")
    return named


def config_of(header: Header, file: Path) -> dict[str, Any]:
    """Raises `ValueError`, or `KeyError` with what the file lacks."""
    architecture = header.metadata["general.architecture"]
    if architecture not in _FAMILIES:
        raise ValueError(
            f"its architecture {architecture:.80} is not supported; these are: {', '.join(_FAMILIES)}"
        )
    own = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    (model_type, family), tensors = _FAMILIES[architecture], named_tensors(header)
    hidden, heads = own["embedding_length"], own["attention.head_count"]
    head_dim = own.get("attention.key_length", hidden // heads)
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("it turns only a part of each head, which is not supported")
    kinds = {name.removesuffix(".weight"): entry.kind for name, entry in tensors.items()}
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": own["feed_forward_length"],
        "num_hidden_layers": own["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(own, header.tensors.get(_ROPE_FACTORS), head_dim, file),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "qkv_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        # llama.cpp's converter reorders the rows of a Llama's queries and keys to match.
        "turns_neighbours": architecture == "llama",
    }
    if quantised := {name: kind.name for name, kind in kinds.items() if kind.weights > 1}:
        config["quantization_config"] = {"quant_method": "gguf", "kinds": quantised}
    if architecture == "qwen3moe":
        config["num_experts"], config["num_experts_per_tok"] = own["expert_count"], own["expert_used_count"]
        config["moe_intermediate_size"] = header.tensors["blk.0.ffn_up_exps.weight"].shape[1]
        config["norm_topk_prob"] = True
    elif own.get("expert_count"):
        raise ValueError(f"experts are supported with the architecture qwen3moe, and not with {architecture}")
    return config


def _rope(own: dict[str, Any], factors: Entry | None, head_dim: int, file: Path) -> dict[str, Any]:
    for key, usual in _USUAL_SCALING.items():
        if own.get(f"rope.scaling.{key}", usual) != usual:
            raise ValueError(f"its rope.scaling.{key} is not {usual}, and no other is supported")
    theta = own.get("rope.freq_base", 10000.0)
    # As in llama.cpp, a factor with no type is linear. Older files have it under the second name.
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1.0
    scaling = own.get("rope.scaling.type", "none" if factor == 1 else "linear")
    if factors:
        found = np.fromfile(file, np.float32, factors.size // 4, offset=factors.start)
        return {"rope_theta": theta, **_llama3(found, theta, head_dim)}
    if scaling == "none":
        return {"rope_theta": theta, "rope_type": "default"}
    rope = {"rope_theta": theta, "rope_type": scaling, "factor": factor}
    if scaling == "yarn":
        rope["original_max_position_embeddings"] = own["rope.scaling.original_context_length"]
    elif scaling != "linear":
        raise ValueError(f"its rope scaling {scaling:.80} is not supported")
    return rope


def _llama3(factors: Any, theta: float, head_dim: int) -> dict[str, Any]:
    """The file has what each frequency is divided by. They must be those of Llama 3's published settings."""
    factor, trained = float(factors.max()), 8192
    turns = trained / (2 * np.pi) * theta ** -(np.arange(0, head_dim, 2) / head_dim)
    kept = np.clip((turns - 1) / 3, 0, 1)
    if factors.shape != kept.shape or not np.allclose(factors, 1 / (kept + (1 - kept) / factor), rtol=1e-3):
        raise ValueError("its rope factors are not Llama 3's, and no others are supported")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": trained,
    }
