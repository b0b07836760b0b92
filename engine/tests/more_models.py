"""Tiny models with latent attention, sinks or chunked windows. `tiny_model` knows their names."""

_LATENT = {"kv_lora_rank": 48, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_DEEPSEEK = {**_LATENT, **_EXPERTS, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}


def _heads(count):
    return {"num_attention_heads": count, "num_key_value_heads": count, "hidden_size": 96}


LATENT = {
    "deepseek_v2": {
        **_DEEPSEEK,
        **_heads(6),
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 1.5,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": {
        **_DEEPSEEK,
        **_heads(8),
        "q_lora_rank": 40,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "minicpm3": {
        **_LATENT,
        **_heads(8),
        "q_lora_rank": 40,
        "attention_bias": True,
        "scale_emb": 3,
        "dim_model_base": 48,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "factor": 1.0,
            "original_max_position_embeddings": 1024,
            "short_factor": [1.0, 1.5, 2.0, 3.0],
            "long_factor": [1.0, 1.5, 2.0, 3.0],
        },
    },
}
WINDOWED = {
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 24,
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "rope_parameters": {**_YARN, "truncate": False},
    },
    "llama4_text": {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "attention_chunk_size": 24,
        "floor_scale": 16,
        "attn_scale": 0.5,
        "intermediate_size": 48,
        "intermediate_size_mlp": 80,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
    },
}
