"""Finding a checkpoint's transformers class, and making a model of it or saying why not."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.layers.rotary import context_limit
from tandem.models.fallback.bridge import Unfit
from tandem.models.fallback.model import Adapted
from tandem.models.fallback.trace import trace
from tandem.models.fallback.trial import check
from tandem.weights.checkpoint import stored_tensors, weight_files
from tandem.weights.sharded import read_sharded
from tandem_kernels.launch import is_hopper_or_later

log = logging.getLogger(__name__)
ENTRY_POINTS = "tandem.models"


class Fallback:
    """Stands where the registry has a family's own code."""

    def __init__(self, name: str, kind: Any, config: Any, folder: Path) -> None:
        self._name, self._kind, self._folder = name, kind, folder
        with _refusing(name):
            if not isinstance(getattr(config, "max_position_embeddings", None), int):
                raise Unfit("its config gives no `max_position_embeddings`")
            self._trace = trace(kind, config, context_limit(config))

    def __call__(self, config: Any, context: int, parts: Parts) -> Adapted:
        name, device = self._name, parts.device
        with _refusing(name):
            if parts.ranks.sharding.splits_model or parts.ranks.sharding.ep > 1:
                raise Unfit("that does not split a model: leave `engine.tp`, `engine.pp` and `engine.ep` out")
            if device.type == "meta":
                return Adapted(self._kind, config, self._trace, parts, [], "eager")
            grouped = self._trace.has_experts and device.type == "cuda"
            if grouped and not (parts.dtype == torch.bfloat16 and is_hopper_or_later(device)):
                raise Unfit("its experts fit in a CUDA graph only in bfloat16, on Hopper or later")
            check(self._kind, config, self._trace, context, device)
            if device.type == "cuda":
                torch.cuda.empty_cache()  # or small weights would be cut from the trial's buffer, and keep it
            sharded = read_sharded(self._folder)
            stored = sharded.tensors() if sharded else stored_tensors(weight_files(self._folder))
            model = Adapted(
                self._kind, config, self._trace, parts, stored, "grouped_mm" if grouped else "eager"
            )
        log.warning(
            "%s is not a native family: it runs through the transformers fallback, which is slower", name
        )
        return model


def find_fallback(
    name: str, by_type: bool, raw: dict[str, Any], folder: Path, trusted: bool
) -> tuple[Fallback, Any] | None:
    """`raw` is the checkpoint's config.json. Only if `trusted` is code from `folder` run.

    With `by_type`, the architecture `name` stands for whichever class transformers has for the model type.
    """
    model_type, remote = str(raw.get("model_type")), raw.get("auto_map")
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    known = known if by_type or name == known else None
    remote = remote.get("AutoModelForCausalLM") if isinstance(remote, dict) else None
    added = entry_points(group=ENTRY_POINTS, name=name)
    if not (added or known or remote):
        return None
    if not (added or known or trusted):
        raise SetupError(
            f"{name} needs the Python code in its checkpoint: read that, and if you trust it "
            "set `engine.trustRemoteCode: true` (--trust-remote-code)"
        )
    with _refusing(name):
        kind: Any
        if added:
            kind = added[name].load()
        elif known:
            kind = getattr(transformers, known)
        else:
            kind = get_class_from_dynamic_module(str(remote), str(folder))
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()) or not kind.config_class:
            raise Unfit(f"{kind!r} is no PreTrainedModel with a `config_class`")
        reader = kind.config_class
        # A type may borrow another's class, and have its own names for settings and tensors.
        if known and not added and reader not in (own := CONFIG_MAPPING[model_type]).sub_configs.values():
            reader = own
        config = reader.from_pretrained(folder)
    return Fallback(name, kind, config, folder), config


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # another's code may raise anything
        cause = (
            error if isinstance(error, Unfit) else f"{type(error).__name__}: {' '.join(str(error).split())}"
        )
        raise SetupError(
            f"{name} is not a native family, and the transformers fallback cannot run it: {cause}"
        ) from error
