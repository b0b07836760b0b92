"""From the settings to a draft model on the device. It is whole on the rank that samples, and on no other."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.embedding import Embedding
from tandem.layers.formats import choose_format
from tandem.layers.formats.plain import Format
from tandem.layers.linear import Linear
from tandem.layers.parts import Parts
from tandem.layers.rotary import context_limit
from tandem.models.base import Model
from tandem.models.decoder import EMBEDDING, Decoder
from tandem.models.draft_heads import DraftHead, Eagle, Eagle3, NextToken
from tandem.models.pooled import Pooled
from tandem.models.registry import read_config
from tandem.models.vision.seeing import Seeing
from tandem.runner import memory
from tandem.runner.page_layout import check_cache_type
from tandem.runner.residence import Stored, fill_parts, open_checkpoint
from tandem.runner.speculation.vocabulary import check_vocabulary
from tandem.weights.checkpoint import untie_own_head
from tandem.weights.eagle import eagle_tensors, read_eagle_config
from tandem.weights.identity import weights_digest
from tandem.weights.sharded import MANIFEST
from tandem.weights.source import model_folder, read_json
from tandem_kernels.norm import Norm

IGNORED = ("d2t", "t2d", "embed_tokens.weight", "inv_freq")  # ends of names that a head may leave unread
META = torch.device("meta")


class Draft(NamedTuple):
    model: Model | DraftHead
    parts: Parts
    digest: str


class Target(NamedTuple):
    """The model that verifies."""

    model: Any
    config: Any
    folder: Path
    parts: Parts


def check_draft(target: Target, settings: EngineSettings) -> None:
    """Before any weights are fetched."""
    method, config = settings.speculate, target.config
    if method and isinstance(target.model, Pooled):
        raise SetupError("this model generates no text: leave `engine.speculate` (--speculate) out")
    if method in ("eagle", "mtp") and not isinstance(target.model, Decoder):
        raise SetupError(
            f"{method} needs a text model of a family that Tandem has its own code for: "
            "set `engine.speculate` (--speculate) to ngram or draft"
        )
    if method == "mtp":
        raw = read_json(target.folder / "config.json")
        if config.model_type != "deepseek_v3" or not raw.get("num_nextn_predict_layers"):
            raise SetupError(
                "mtp needs a checkpoint of DeepSeek V3's architecture with `num_nextn_predict_layers`: "
                "choose another `engine.speculate` (--speculate)"
            )
        if (target.folder / MANIFEST).is_file():
            raise SetupError("a sharded checkpoint has no layer for mtp: use the one that it was made from")
    if not settings.draft_model:
        return
    folder = model_folder(settings.draft_model, weights=False)
    if method == "eagle":
        own = read_eagle_config(folder, config.num_hidden_layers)
        if (own.vocab_size, own.hidden_size) != (config.vocab_size, config.hidden_size):
            raise SetupError(
                f"the draft model is for a vocabulary of {own.vocab_size} and a width of {own.hidden_size}, "
                f"and the model has {config.vocab_size} and {config.hidden_size}: choose a head made for it"
            )
    else:
        check_vocabulary(folder, target.folder)


def load_draft(
    target: Target, context: int, settings: EngineSettings, progress: Callable[[str], None]
) -> Draft | None:
    if settings.speculate in (None, "ngram"):
        return None
    progress("loading the draft model")
    if not settings.draft_model:
        return _load_head(target, None, context, settings)
    try:
        if settings.speculate == "eagle":
            return _load_head(target, settings.draft_model, context, settings)
        return _load_small_model(target, settings.draft_model, context, settings)
    except SetupError as error:
        raise SetupError(f"with the draft model {settings.draft_model}: {error}") from None


def _alone(target: Target, device: torch.device, format: Format | None = None) -> Parts:
    return Parts(device, target.parts.dtype, target.parts.kernels, format)


def _load_small_model(target: Target, name: str, context: int, settings: EngineSettings) -> Draft:
    folder = model_folder(name, weights=True)
    make, config = read_config(folder, settings.trust_remote_code)
    format = choose_format(folder, EngineSettings())
    untie_own_head(config, folder)
    measured = _alone(target, META, format)
    if isinstance(make(config, 1, measured), Pooled | Seeing):
        raise SetupError("it must be a text model that generates")
    if (limit := context_limit(config)) < context:
        raise SetupError(
            f"its context is {limit} tokens: lower `engine.maxModelLen` (--max-model-len) to that"
        )
    check_cache_type(measured, settings)
    memory.check_weights_fit(measured.weight_bytes, target.parts.device, settings)
    model = make(config, context, parts := _alone(target, target.parts.device, format))
    assert not isinstance(model, Pooled)
    return _filled(model, parts, open_checkpoint(folder, parts.targets))


def _load_head(target: Target, name: str | None, context: int, settings: EngineSettings) -> Draft:
    """With no name, from the model's own checkpoint."""
    tensors, layers = eagle_tensors(name) if name else {}, target.config.num_hidden_layers
    config = read_eagle_config(model_folder(name, weights=False), layers) if name else None

    def build(device: torch.device) -> tuple[DraftHead, Parts, Parts]:
        parts, ends = _alone(target, device, None if name else target.parts.format), _Ends(target, device)
        if name:
            return _eagle(config, layers, tensors, context, parts, ends), parts, ends.parts
        return NextToken(target.config, context, parts, ends), parts, ends.parts

    _, *measured = build(META)
    memory.check_weights_fit(sum(each.weight_bytes for each in measured), target.parts.device, settings)
    head, parts, borrowed = build(target.parts.device)
    if borrowed.targets:
        fill_parts(borrowed, open_checkpoint(target.folder, borrowed.targets))
    if name:
        return _filled(head, parts, Stored(tensors, f"{weights_digest(tensors)} {head.taps}"))
    return _filled(head, parts, open_checkpoint(target.folder, parts.targets))


def _eagle(
    config: Any, layers: int, tensors: Mapping[str, Tensor], context: int, parts: Parts, ends: "_Ends"
) -> DraftHead:
    """`layers` are the model's."""
    config.qkv_bias = any(key.endswith("q_proj.bias") for key in tensors)
    kind = Eagle3 if any(key.endswith("hidden_norm.weight") for key in tensors) else Eagle
    head = kind(config, tensors, context, parts, ends)
    if not all(0 <= tap < layers for tap in head.taps):
        raise SetupError(f"it reads the layers {list(head.taps)}, and the model has {layers}")
    if unread := sorted(key for key in tensors.keys() - parts.targets.keys() if not key.endswith(IGNORED)):
        raise SetupError(f"it is no EAGLE or EAGLE-3 head that Tandem knows, as it has a tensor {unread[0]}")
    return head


def _filled(model: Model | DraftHead, parts: Parts, stored: Stored) -> Draft:
    fill_parts(parts, stored)
    return Draft(model, parts, stored.digest)


class _Ends:
    """`Borrowed`. Where a rank has only a share of them, they are read again, whole."""

    def __init__(self, target: Target, device: torch.device) -> None:
        self.parts = _alone(target, device, target.parts.format)
        self._model, self._tied = target.model, target.config.tie_word_embeddings
        self._sizes = target.model.vocab_size, target.model.width
        self._shared = target.parts.ranks.tensor.size == 1
        self._embedding: Embedding | None = target.model.embedding if self._shared else None

    def embedding(self) -> Embedding:
        self._embedding = self._embedding or self.parts.embedding(EMBEDDING, *self._sizes)
        return self._embedding

    def logits(self, norm: Norm | None) -> Linear:
        whole = self._model.logits
        if not self._shared:
            matrix = self.embedding() if self._tied else "lm_head"
            whole = self.parts.logits(matrix, *self._sizes, self._model.norm)
        linear: Linear = copy.copy(whole.linear)
        linear.product, linear.scale = linear.product._replace(norm=norm), self._model.logits.linear.scale
        linear.tuned = []
        return linear
