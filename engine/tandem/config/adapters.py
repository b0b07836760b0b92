"""The flag `--lora`, and the config of a PEFT adapter. An option that we would not follow is refused."""

import argparse
import json
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.config.text_file import read_text

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
USUAL_RANK, MOST_RANK = 16, 512
USUAL_SLOTS = (4, 32)  # for the adapters of `--lora`: one each, within these
UNSUPPORTED = (
    "alora_invocation_tokens", "layer_replication", "lora_bias", "modules_to_save", "target_parameters",
    "trainable_token_indices",
)  # fmt: skip
# Any other `use_*` or `*_config` is a variant with mathematics of its own, perhaps from a later PEFT.
HARMLESS = ("use_rslora", "eva_config", "runtime_config")
# The other ways to start training change the base weights too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
Rank = Annotated[int, Field(gt=0, lt=2**31)]


class AdapterConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    peft_type: Literal["LORA"]
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []

    def rank(self, module: str) -> int:
        return _matched(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _matched(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def surely_targets(self, module: str) -> bool:
        if isinstance(self.target_modules, str) or self.exclude_modules or self.layers_to_transform != []:
            return False
        return any(f".{module}".endswith(f".{target}") for target in self.target_modules)


def _matched(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """As in PEFT, a key is a regular expression for the end of a module's name, and the first one wins."""
    try:
        return next((v for key, v in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except (re.error, OverflowError) as error:
        raise SetupError(f"a key of `rank_pattern` or `alpha_pattern` is malformed: {error}") from None


def read_adapter_config(folder: str) -> AdapterConfig:
    if not (os.path.isabs(folder) and os.path.isdir(folder)):
        raise SetupError(
            f"{folder!r:.200} is not the absolute path of a folder that the worker sees. "
            "An adapter is not fetched from the hub: download it first"
        )
    path = Path(folder, CONFIG)
    try:
        given = json.loads(read_text(path))
        if not isinstance(given, dict):
            raise ValueError("it holds no JSON object")
        given = {key: value for key, value in given.items() if value is not None}
        config = AdapterConfig.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"{path} is not that of a LoRA adapter: {first['loc'][0]}: {first['msg']}") from None
    except ValueError as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    for key, value in given.items():
        is_variant = (key.startswith("use_") or key.endswith("_config")) and key not in HARMLESS
        if (
            (value and (is_variant or key in UNSUPPORTED))
            or (key == "bias" and value != "none")
            or (key == "init_lora_weights" and value not in PLAIN_STARTS)
        ):
            raise SetupError(
                f"{path} sets `{key}` to {value!r:.100}, which is not supported: "
                "merge the adapter into its model, and serve that"
            )
    return config


def check_adapter_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
        raise SetupError(f"an adapter's name must be 1 to 200 printable characters, not {name!r:.100}")
    return name


def add_lora_flag(parser: argparse.ArgumentParser) -> None:
    text = "A folder with a PEFT adapter, which requests pick by NAME as their `model`. Repeatable."
    parser.add_argument("--lora", action="append", default=[], metavar="NAME=PATH", help=text)


def adapters_from(args: argparse.Namespace) -> dict[str, str]:
    """The absolute path for each name."""
    paths: dict[str, str] = {}
    for given in args.lora:
        name, _, path = given.partition("=")
        if not (name and path and path.isprintable()):
            raise SetupError(f"--lora takes NAME=PATH, not {given!r}")
        if check_adapter_name(name) in paths:
            raise SetupError(f"--lora names {name!r} twice")
        paths[name] = os.path.abspath(os.path.expanduser(path))
    return paths


def with_room_for(paths: dict[str, str], settings: EngineSettings) -> EngineSettings:
    """Choose the slots and the rank that were left out."""
    if not paths:
        return settings
    configs = [read_adapter_config(path) for path in paths.values()]
    rank = max(USUAL_RANK, *(rank for one in configs for rank in (one.r, *one.rank_pattern.values())))
    slots = settings.lora_slots or min(max(len(paths), USUAL_SLOTS[0]), USUAL_SLOTS[1])
    rank = settings.lora_rank or min(rank, MOST_RANK)
    return settings.model_copy(update={"lora_slots": slots, "lora_rank": rank})
