"""Which of a checkpoint's tensors fill each of a model's weights, by transformers' own rules."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tandem.config.errors import SetupError
from tandem.models.fallback.bridge import Unfit
from tandem.weights.checkpoint import Read

STACKINGS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])  # how experts are put together


class Sources(NamedTuple):
    """By the model's names."""

    names: dict[str, str]  # the checkpoint's name
    readers: dict[str, Read]  # for the weights that are made of several tensors


def find_sources(model: Any, stored: Iterable[str]) -> Sources:
    rules, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    names: dict[str, str] = {}
    pieces: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=_in_numbers):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if pattern is None:
            names[name] = key
        elif name in own:
            pieces[name][pattern].append(key)

    readers: dict[str, Read] = {}
    for name, found in pieces.items():
        rule = by_pattern[next(iter(found))]
        steps = [type(step).__name__ for step in rule.operations]
        if steps not in STACKINGS:
            raise Unfit(f"its weight {name} has to be converted as it loads ({', '.join(steps)})")
        groups = [found[pattern] for pattern in rule.source_patterns if found[pattern]]
        axes = rule.operations[0].dim, rule.operations[-1].dim
        readers[name] = partial(_stacked, name, own[name].shape, groups, *axes)
    return Sources(names, readers)


def _in_numbers(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _stacked(
    name: str,
    shape: torch.Size,
    groups: list[list[str]],
    along: int,
    beside: int,
    stored: Mapping[str, Tensor],
) -> Tensor:
    try:
        whole = torch.cat([torch.stack([stored[key] for key in keys], along) for keys in groups], beside)
    except RuntimeError as error:
        raise SetupError(f"the checkpoint's tensors for {name} do not fit together: {error}") from None
    if whole.shape != shape or not whole.is_floating_point() or whole.element_size() < 2:
        raise SetupError(
            f"the checkpoint's tensors for {name} make {whole.dtype} {list(whole.shape)}, "
            f"but its config.json calls for unquantised {list(shape)}"
        )
    return whole
