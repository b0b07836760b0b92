"""Tiny seeded checkpoints of each family that sees, and the pictures and videos that tests draw."""

import atexit
import base64
import copy
import functools
import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tiny_models import mix_signs, save_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPECIAL = [
    "<s>", "<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
    "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>",
    "<start_of_image>", "<end_of_image>", "<image_soft_token>",
]  # fmt: skip
ID = {text: 512 + at for at, text in enumerate(SPECIAL)}
TEXT = {
    "vocab_size": 544,
    "max_position_embeddings": 2048,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 511,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
CLIP = TOWER | {"model_type": "clip_vision_model", "image_size": 24, "patch_size": 4}
SIGLIP = TOWER | {"model_type": "siglip_vision_model", "image_size": 22, "patch_size": 4}  # 5.5 patches
CROPPED = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
QWEN = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4}
QWEN_PIXELS = ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 64 * 60}})
LLAVA = {"image_token_index": ID["<image>"], "vision_config": CLIP}


def _pinpoints(side):
    return {"image_grid_pinpoints": [[side * a, side * b] for a, b in ((1, 2), (2, 1), (2, 2), (2, 3))]}


def _smol(kind):
    vision = TOWER | {"image_size": 32, "patch_size": 4}
    config = {"image_token_id": ID["<image>"], "scale_factor": 2, "pad_token_id": None}
    config |= {"vision_config": vision, "text_config": TEXT | {"model_type": "llama"}}
    return config, (kind, {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}})


# The config, and the image processor
SHAPES = {
    "idefics3": _smol("Idefics3"),
    "smolvlm": _smol("SmolVLM"),
    "qwen2_vl": (
        QWEN
        | {"text_config": TEXT | MROPE, "vision_config": QWEN_TOWER | {"embed_dim": 32, "hidden_size": 64}},
        QWEN_PIXELS,
    ),
    "qwen2_5_vl": (
        QWEN
        | {
            "text_config": TEXT | MROPE,
            "tie_word_embeddings": True,
            "vision_config": QWEN_TOWER
            | {"hidden_size": 32, "intermediate_size": 44, "out_hidden_size": 64, "tokens_per_second": 3}
            | {"window_size": 24, "fullatt_block_indexes": [1]},
        },
        QWEN_PIXELS,
    ),
    "llava": (
        LLAVA | {"text_config": TEXT | {"model_type": "llama"}, "vision_feature_layer": [-3, -2]},
        ("CLIP", CROPPED),
    ),
    "llava_next": (
        LLAVA | _pinpoints(24) | {"text_config": TEXT | {"model_type": "mistral", "sliding_window": 24}},
        ("LlavaNext", CROPPED | _pinpoints(24)),
    ),
    "llava_onevision": (
        LLAVA
        | _pinpoints(22)
        | {"vision_config": SIGLIP, "text_config": TEXT | {"model_type": "qwen2"}}
        | {"video_token_index": ID["<video>"], "vision_aspect_ratio": "anyres_max_2"},
        ("LlavaOnevision", {"size": {"height": 22, "width": 22}} | _pinpoints(22)),
    ),
    "gemma3": (
        {
            "image_token_index": ID["<image_soft_token>"],
            "mm_tokens_per_image": 36,
            "vision_config": SIGLIP | {"image_size": 48},
            "text_config": TEXT
            | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 24}
            | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
            | {"num_hidden_layers": 3},
        },
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
    ),
    "clip": (
        {
            "projection_dim": 24,
            "vision_config": CLIP,
            "text_config": TOWER | {"vocab_size": 544, "bos_token_id": ID["<s>"], "eos_token_id": 511},
        },
        ("CLIP", CROPPED),
    ),
}
FAMILIES = [family for family in SHAPES if family != "clip"]

_WIDE = TEXT | {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 3072}
_WIDE |= {"max_position_embeddings": 8192}
REAL_WIDTHS = {
    "qwen2_5_vl": (
        QWEN
        | {
            "text_config": _WIDE
            | {"rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [16, 24, 24]}},
            "vision_config": {
                "depth": 4,
                "hidden_size": 1280,
                "out_hidden_size": 1024,
                "fullatt_block_indexes": [1, 3],
            },
        },
        {"size": {"shortest_edge": 3136, "longest_edge": 12_845_056}},
    ),
    "gemma3": (
        SHAPES["gemma3"][0]
        | {
            "mm_tokens_per_image": 256,
            "text_config": SHAPES["gemma3"][0]["text_config"]
            | _WIDE
            | {"num_hidden_layers": 3}
            | {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 1024},
            "vision_config": SIGLIP
            | {"image_size": 896, "patch_size": 14, "hidden_size": 1152}
            | {"num_attention_heads": 16, "intermediate_size": 4304},
        },
        {"size": {"height": 896, "width": 896}},
    ),
}


def template_of(family):
    image, video = "<image>", "<video>"
    if family.startswith("qwen"):
        image, video = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    elif family == "gemma3":
        image = "<start_of_image>"
    return (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{{{{ '{image}' if m.role != 'system' }}}}"
        f"{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def save_model(folder, family, config=None, pixels=None):
    import torch
    import transformers
    from tokenizers import processors

    own, (kind, options) = SHAPES[family]
    auto = transformers.AutoModel if family == "clip" else transformers.AutoModelForImageTextToText
    model = auto.from_config(transformers.AutoConfig.for_model(family, **copy.deepcopy(config or own)))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.dim() >= 2:
                weight.copy_(noise * 1.5 * weight[0].numel() ** -0.5)
            else:
                weight.copy_(noise * 0.3 + (("norm" in name or "ln_" in name) and "weight" in name))
    if family == "gemma3":
        mix_signs(model.model.language_model.norm)
    model.save_pretrained(folder)
    getattr(transformers, f"{kind}ImageProcessorPil")(**pixels or options).save_pretrained(folder)

    save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    if family in ("llava", "clip"):  # their tokenizers add a start, and their templates write none
        tokenizer.bos_token = "<s>"
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A <|endoftext|>" if family == "clip" else "<s> $A",
            special_tokens=[("<s>", ID["<s>"]), ("<|endoftext|>", 511)],
        )
    tokenizer.chat_template = template_of(family)
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def tiny_vision_model(family):
    root = tempfile.mkdtemp(prefix="tandem-test-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return save_model(Path(root) / f"tiny-{family}", family)


def drawing(seed, width=70, height=45):
    """Overlapping shapes, with no symmetry."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), "white")
    for number in range(12):
        corners = np.sort(rng.integers(0, (width, height), (2, 2)), axis=0).ravel().tolist()
        draw = ImageDraw.Draw(image)
        (draw.ellipse, draw.rectangle)[number % 2](corners, tuple(rng.integers(0, 256, 3).tolist()))
    return image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def filmed(frames, rate=2, format="mov", codec="png", pixels="rgb24", rotation=0, **options):
    """Without loss, unless told otherwise."""
    av, file = pytest.importorskip("av"), io.BytesIO()
    with av.open(file, "w", format=format) as container:
        track = container.add_stream(codec, rate=rate, options=options)
        (track.width, track.height), track.pix_fmt = frames[0].size, pixels
        if rotation:
            track.set_display_rotation(rotation)
        for frame in frames:
            container.mux(track.encode(av.VideoFrame.from_image(frame)))
        container.mux(track.encode())
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def part(given, detail="auto"):
    """Of a message: for text, a picture, or a list of frames."""
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if isinstance(given, list):
        return {"type": "video_url", "video_url": {"url": data_url(filmed(given), "video/mp4")}}
    return {"type": "image_url", "image_url": {"url": data_url(saved(given)), "detail": detail}}


def asking(*content, detail="auto"):
    return [{"role": "user", "content": [part(given, detail) for given in content]}]
