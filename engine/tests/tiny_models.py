"""Tiny seeded checkpoints of each family, and transformers as the reference for them."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from more_models import LATENT, WINDOWED

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 512
CONTEXT = 1024

# Each family turns on what sets it apart, at sizes that short prompts reach.
SHAPES = {
    "llama": {
        "model_type": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {"model_type": "mistral", "sliding_window": 24},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
        "num_attention_heads": 6,
        "hidden_size": 96,
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    },
}
FAMILIES = list(SHAPES)
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
MIXTURES = {
    "qwen2_moe": {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 80, "norm_topk_prob": False},
    "qwen3_moe": {**_QWEN_EXPERTS, "norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 24},
    "granitemoe": {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.4,
        "logits_scaling": 2.0,
    },
}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 24, "pad_token_id": None}
_LONGROPE = {"short_factor": [1 + i / 4 for i in range(6)], "long_factor": [9.0] * 6, "rope_theta": 1e4}
RELATIVES = {
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": {
        **_GEMMA,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
        },
    },
    "phi3": {
        "pad_token_id": None,
        "sliding_window": 24,
        "original_max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75, **_LONGROPE},
    },
    "glm4": {"pad_token_id": None, "head_dim": 32},
}
SHAPES |= {name: {"model_type": name, **shape} for name, shape in (MIXTURES | RELATIVES).items()}
SHAPES |= {name: {"model_type": name, **shape} for name, shape in (LATENT | WINDOWED).items()}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġw{i}" for i in range(VOCAB - 1 - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)


def mix_signs(norm):
    """For Gemma's last norm. Its scaled, tied embedding would otherwise make each token predict itself."""
    norm.weight.data[::2] = -2 - norm.weight.data[::2]  # it multiplies by 1 + weight


def save_model(folder, model_type, spread=1.5, **overrides):
    """Weights are large, and attention sharp, so that a wrong mask or position changes the text."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": VOCAB,
        "max_position_embeddings": CONTEXT,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "bos_token_id": None,
        "eos_token_id": VOCAB - 1,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | overrides))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.dim() >= 2:
                weight.copy_(noise * spread * weight.shape[-1] ** -0.5)
            else:
                weight.copy_(noise * 0.3 + ("norm" in name))
        if model_type.startswith("gemma"):
            mix_signs(model.model.norm)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@functools.cache
def tiny_model(family="llama"):
    root = tempfile.mkdtemp(prefix="tandem-test-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return save_model(Path(root) / f"tiny-{family}", **SHAPES[family])


@functools.cache
def reference_model(model):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    # In some releases the default attention leaves a cap on the scores out.
    capped = getattr(AutoConfig.from_pretrained(model), "attn_logit_softcapping", None)
    options = {"dtype": torch.float32, "attn_implementation": "eager" if capped else None}
    return AutoModelForCausalLM.from_pretrained(model, **options).eval()


def reference_tokens(model, prompt_ids, n):
    """The `n` tokens that greedy decoding in fp32 gives, end tokens or not."""
    import torch

    tokens, cache, fed = [], None, list(prompt_ids)
    with torch.no_grad():
        for _ in range(n):
            out = reference_model(str(model))(torch.tensor([fed]), past_key_values=cache, logits_to_keep=1)
            cache, fed = out.past_key_values, [int(out.logits[0, -1].argmax())]
            tokens += fed
    return tokens
