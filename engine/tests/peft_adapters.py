"""Adapters that peft writes, each with the model that peft makes of it."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from option_runs import Ask, mixed
from tandem.protocol.adapters import Adapter
from tiny_models import reference_model

KINDS = {
    "all": {"r": 16, "lora_alpha": 8, "target_modules": "all-linear"},
    "some": {"r": 3, "lora_alpha": 7, "target_modules": ["k_proj", "up_proj"], "use_rslora": True},
    "uneven": {
        "r": 4,
        "lora_alpha": 4,
        "target_modules": ["q_proj", "v_proj", "gate_proj", "down_proj"],
        "rank_pattern": {"v_proj": 20, r"layers\.1\.mlp\.down_proj": 9},
        "alpha_pattern": {"q_proj": 11},
        "use_rslora": True,
    },
    "one layer": {"r": 8, "lora_alpha": 16, "target_modules": ["o_proj"], "layers_to_transform": [1]},
}


class Tuned(NamedTuple):
    path: Path
    merged: Path  # a checkpoint for transformers


def save_adapter(model, folder, seed=0, **options):
    import peft

    tuned = peft.get_peft_model(copy.deepcopy(reference_model(str(model))), peft.LoraConfig(**options))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in tuned.named_parameters():
            if "lora_" in name:
                weight.copy_(torch.randn(weight.shape, generator=generator) * 0.7 * weight.shape[-1] ** -0.5)
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=False)
    tuned.merge_and_unload().save_pretrained(folder / "merged")
    return Tuned(folder / "adapter", folder / "merged")


@dataclass
class AdaptedAsk(Ask):
    adapter: Adapter | None = None

    def submit(self, id):
        submit = super().submit(id)
        submit.adapter = self.adapter
        return submit


def asks_for(adapter, page=16):
    """The same prompts for every adapter, with logprobs, hidden states and neither."""
    return [AdaptedAsk(ask.prompt, 5, ask.options, adapter=adapter) for ask in mixed(page)[:3]]
