#!/usr/bin/env python3
"""Write a seeded EAGLE-3 head for a dense model. It costs what a published head does, and always misses.

draft_head.py /dev/shm/qwen3-8b /dev/shm/head
"""

import argparse
import json
from pathlib import Path

import torch
from adapters import projections
from safetensors.torch import save_file

DRAFT_VOCABULARY = 32_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    config = json.loads((args.model / "config.json").read_text())
    width, vocabulary = config["hidden_size"], min(DRAFT_VOCABULARY, config["vocab_size"])
    shapes = {"fc": (width, 3 * width), "lm_head": (vocabulary, width)}
    for name, (outputs, inputs) in projections(config).items():
        reads_token_too = name.endswith(("q_proj", "k_proj", "v_proj"))
        shapes[f"midlayer.{name}"] = outputs, inputs * (1 + reads_token_too)
    torch.manual_seed(0)
    tensors = {f"{name}.weight": (torch.randn(shape) * 0.02).bfloat16() for name, shape in shapes.items()}
    norms = ["norm", "midlayer.hidden_norm", "midlayer.input_layernorm", "midlayer.post_attention_layernorm"]
    tensors |= {f"{name}.weight": torch.ones(width, dtype=torch.bfloat16) for name in norms}
    args.folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | {"d2t": torch.zeros(vocabulary, dtype=torch.long)}, args.folder / "model.safetensors")
    own = {"num_hidden_layers": 1, "draft_vocab_size": vocabulary}
    (args.folder / "config.json").write_text(json.dumps(config | own))


if __name__ == "__main__":
    main()
