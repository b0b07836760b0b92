#!/usr/bin/env python3
"""Write seeded LoRA adapters on all seven projections of a dense model, for the yardstick's `lora` variant.

    adapters.py /dev/shm/qwen3-8b /dev/shm/adapters

It prints the flags that have `tandem serve` load them, as lora0, lora1 and so on.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file


def projections(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Outputs and inputs."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    q, kv = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    attention = {"q_proj": (q, hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden), "o_proj": (hidden, q)}
    mlp = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    return {f"self_attn.{n}": size for n, size in attention.items()} | {f"mlp.{n}": s for n, s in mlp.items()}


def write_adapter(config: dict[str, Any], rank: int, folder: Path) -> None:
    tensors, shapes = {}, projections(config)
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            at = f"base_model.model.model.layers.{layer}.{name}"
            for matrix, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
                tensors[f"{at}.lora_{matrix}.weight"] = (torch.randn(shape) * 0.02).bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.partition(".")[2] for name in shapes]
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"task_type": "CAUSAL_LM"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    config = json.loads((args.model / "config.json").read_text())
    torch.manual_seed(0)
    torch.set_num_threads(1)  # on matrices this small, more threads only spin
    for name in (f"lora{number}" for number in range(args.count)):
        write_adapter(config, args.rank, args.folder / name)
        print(f"--lora={name}={args.folder / name}")


if __name__ == "__main__":
    main()
