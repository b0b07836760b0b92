"""Requests that each have a picture of their own, for any server with OpenAI's chat API.

    pictures.py checkpoint /dev/shm/qwen2.5-vl-7b
    pictures.py run http://127.0.0.1:8000

The checkpoint holds seeded random weights in Qwen2.5-VL-7B's shapes: it times like the real model, and says
nothing about answers. `run` prints a line of JSON for new pictures, and one for a second question on the last
of them, which a server can answer without its encoder.
"""

import argparse
import asyncio
import base64
import io
import json
import time
from pathlib import Path

import numpy as np
from PIL import Image

from tandem.bench import client
from tandem.bench.figures import Slo, summarize
from tandem.bench.load import Load, Request

FIRST_SPECIAL = 151_643
SPECIAL = {
    0: "<|endoftext|>",
    1: "<|im_start|>",
    2: "<|im_end|>",
    9: "<|vision_start|>",
    10: "<|vision_end|>",
    12: "<|image_pad|>",
    13: "<|video_pad|>",
}
TEXT = {
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128_000,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
TOWER = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "out_hidden_size": 3584,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
    "tokens_per_second": 2,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(folder: Path, text: dict = TEXT, tower: dict = TOWER) -> None:
    import torch
    import transformers
    from tokenizers import pre_tokenizers

    config = transformers.Qwen2_5_VLConfig(text_config=dict(text), vision_config=dict(tower))
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    size = {"shortest_edge": 3136, "longest_edge": 12_845_056}
    transformers.Qwen2VLImageProcessorPil(size=size).save_pretrained(folder)

    # Every id has text, so each token that a server draws is also sent.
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [SPECIAL.get(id - FIRST_SPECIAL, f"Ġw{id}") for id in range(len(pieces), text["vocab_size"])]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], eos_token="<|im_end|>")
    tokenizer.add_tokens(list(SPECIAL.values()), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def picture(rng: np.random.Generator, side: int) -> str:
    """Smooth colours and some grain, which as a JPEG are about as large as a photograph."""
    coarse = Image.fromarray(rng.integers(16, 240, (32, 32, 3), np.uint8))
    smooth = np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC), np.int16)
    grainy = (smooth + rng.integers(-8, 9, (side, side, 1))).clip(0, 255).astype(np.uint8)
    Image.fromarray(grainy).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def asking(url: str, question: str, tokens: int) -> Request:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def loads(args: argparse.Namespace) -> list[Load]:
    rng, at_once = np.random.default_rng(args.seed), args.concurrency
    warm_up = [asking(picture(rng, args.side), "Describe it.", 8) for _ in range(at_once)]
    urls = [picture(rng, args.side) for _ in range(args.requests)]
    first = [asking(url, "Describe it.", args.tokens) for url in urls]
    second = [asking(url, "What is in the corner?", args.tokens) for url in urls[-at_once:]]
    return [
        Load("new pictures", len(first), first, at_once, warm_up=warm_up),
        Load("second question", len(second), second, at_once),
    ]


def measure(url: str, load: Load) -> dict:
    endpoint = client.Endpoint(f"{url.rstrip('/')}/v1", None, None, 600)
    run = asyncio.run(client.run(endpoint, load, lambda _: None))
    return {"workload": load.name} | summarize(run.outcomes, run.seconds, Slo())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("checkpoint").add_argument("folder", type=Path)
    run = commands.add_parser("run")
    run.add_argument("url")
    for name, default in {"requests": 128, "concurrency": 32, "side": 1024, "tokens": 128}.items():
        run.add_argument(f"--{name}", type=int, default=default)
    run.add_argument("--seed", type=int, default=time.time_ns(), help="picks the pictures")
    args = parser.parse_args()
    if args.command == "checkpoint":
        return write_checkpoint(args.folder)
    for load in loads(args):
        print(json.dumps(measure(args.url, load)), flush=True)


if __name__ == "__main__":
    main()
