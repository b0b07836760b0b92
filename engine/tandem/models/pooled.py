"""Models that do not generate: a trunk that gives hidden states, and a pooler that makes one vector of them.

An embedder's pooling is read from its sentence-transformers files. A classifier's is that of transformers.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.layers.rotary import context_limit
from tandem.models.base import Model
from tandem.models.bert import Bert, Dense, first_position
from tandem.models.vision.clip import Clip
from tandem.protocol.options import Abilities
from tandem.weights.names import usual_name
from tandem.weights.source import read_json

ENCODERS = ("Bert", "Roberta", "XLMRoberta")
CLASSIFIER = "ForSequenceClassification"
ENCODER_ARCHITECTURES = [family + end for family in ENCODERS for end in ("Model", CLASSIFIER)]
PREFIXES = ("model.", "bert.", "roberta.")  # a trunk's names have one under a head, and none when saved alone
# The older files of sentence-transformers have a switch for each mode.
MODES = {
    "cls": "cls_token",
    "mean": "mean_tokens",
    "max": "max_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "lasttoken": "lasttoken",
}


class Pooler(NamedTuple):
    mode: str
    head: Callable[[Tensor], Tensor]  # [prompts, width] in fp32 -> their results
    abilities: Abilities

    def gather(self, hidden: Tensor, so_far: Tensor | None, start: int) -> Tensor:
        """Take in a prompt's chunk [tokens, width] from position `start`. Returns [width] in fp32."""
        so_far = so_far if start else None  # a preempted prompt starts again
        if self.mode == "lasttoken":
            return hidden[-1].float()
        if self.mode == "cls":
            return hidden[0].float() if so_far is None else so_far
        if self.mode == "max":
            return hidden.amax(0).float() if so_far is None else so_far.maximum(hidden.amax(0))
        total = hidden.sum(0, dtype=torch.float32)
        return total if so_far is None else so_far + total

    def finish(self, gathered: Tensor, lengths: Tensor) -> Tensor:
        """[prompts, width] and [prompts] -> [prompts, abilities.width] in fp32."""
        if self.mode.startswith("mean"):
            gathered = gathered / (lengths if self.mode == "mean" else lengths.sqrt())[:, None]
        return self.head(gathered).float()


class Pooled(NamedTuple):
    trunk: Model | Bert | Clip
    pooler: Pooler


class PooledMaker(NamedTuple):
    """Stands where the registry has a generating model's class."""

    decoder: Callable[[Any, int, Parts], Model] | None  # None for an encoder
    classifies: bool
    folder: Path

    def __call__(self, config: Any, context: int, parts: Parts) -> Pooled:
        trunk: Model | Bert
        if self.decoder:
            if not getattr(config, "is_causal", True) or getattr(
                config, "use_bidirectional_attention", False
            ):
                raise SetupError("a decoder with bidirectional attention is not supported")
            config.tie_word_embeddings = True  # so that it asks for no lm_head
            trunk = self.decoder(config, context, parts)
        else:
            trunk = Bert(config, parts)
        encoder = self.decoder is None
        return Pooled(
            trunk,
            _classifier(config, parts, encoder)
            if self.classifies
            else _embedder(self.folder, config, encoder),
        )

    def context_limit(self, config: Any) -> int:
        return (
            context_limit(config) if self.decoder else config.max_position_embeddings - first_position(config)
        )

    def trained_context(self) -> int | None:
        """The length at which sentence-transformers cuts a text. Newer ones keep it in the tokenizer."""
        own, tokenizer = self.folder / "sentence_bert_config.json", self.folder / "tokenizer_config.json"
        if not own.is_file():
            return None
        length = read_json(own).get("max_seq_length")
        if length is None and tokenizer.is_file():
            length = read_json(tokenizer).get("model_max_length")
        return length if isinstance(length, int) and length >= 2 else None


def find_pooled(
    name: str, folder: Path, generators: Mapping[str, Callable[[Any, int, Parts], Model]]
) -> PooledMaker | None:
    """The maker for the architecture `name`, unless the checkpoint is one that generates."""
    classifies = name.endswith(CLASSIFIER)
    family = name.removesuffix(CLASSIFIER).removesuffix("Model").removesuffix("ForCausalLM")
    has_modules = (folder / "modules.json").is_file()
    if name in ENCODER_ARCHITECTURES or (family.removesuffix("ForMaskedLM") in ENCODERS and has_modules):
        return PooledMaker(None, classifies, folder)
    decoder = generators.get(f"{family}ForCausalLM")
    if decoder and (name not in generators or has_modules):
        return PooledMaker(decoder, classifies, folder)
    return None


def renamed(stored: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`stored` under the names in `targets`, where the two differ only in a trunk's prefix."""

    def bare(name: str) -> str:
        name = usual_name(name)
        return name.partition(".")[2] if name.startswith(PREFIXES) else name

    wanted = {bare(name): name for name in targets}
    # A reader looks its tensors up by the same kind of name as the targets have.
    other = usual_name if all(usual_name(name) == name for name in targets) else str
    if any(name.startswith("model.layers.") for name in targets):
        wanted = {name: f"model.{name}" for name in stored if name.startswith("layers.")} | wanted
    return {wanted.get(bare(name), other(name)): tensor for name, tensor in stored.items()}


def _classifier(config: Any, parts: Parts, encoder: bool) -> Pooler:
    width, count = config.hidden_size, config.num_labels
    labels = tuple(str(config.id2label.get(index, f"LABEL_{index}")) for index in range(count))
    abilities = Abilities("classify", encoder, count, labels, _activation(config))
    if not encoder:
        score = Dense(parts, ["score"], width, count, bias=False)
        return Pooler("lasttoken", lambda x: score(x.to(parts.dtype)), abilities)
    bert = config.model_type == "bert"
    dense = Dense(parts, ["pooler.dense" if bert else "classifier.dense"], width, width)
    out = Dense(parts, ["classifier" if bert else "classifier.out_proj"], width, count)
    return Pooler("cls", lambda x: out(dense(x.to(parts.dtype)).tanh()), abilities)


def _activation(config: Any) -> Literal["none", "sigmoid", "softmax"]:
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    named = str(named or getattr(config, "sbert_ce_default_activation_function", ""))
    if named.endswith("Identity") or config.problem_type == "regression":
        return "none"
    several = config.problem_type == "multi_label_classification"
    return "sigmoid" if named.endswith("Sigmoid") or several or config.num_labels == 1 else "softmax"


def _embedder(folder: Path, config: Any, encoder: bool) -> Pooler:
    """With no modules.json, it does as sentence-transformers does: the mean, or a decoder's last token."""
    mode, normalised = "mean" if encoder else "lasttoken", False
    for kind, path in _modules(folder / "modules.json"):
        if kind == "Pooling":
            mode = _mode(folder / path / "config.json")
        elif kind == "Normalize":
            normalised = True
        elif kind != "Transformer" or path:
            raise SetupError(
                f"the {kind} module in {folder / path} is not supported, only Pooling and Normalize"
            )
    head = partial(torch.nn.functional.normalize, dim=1) if normalised else Tensor.float
    return Pooler(mode, head, Abilities("embed", encoder, config.hidden_size))


def _modules(file: Path) -> list[tuple[str, str]]:
    if not file.is_file():
        return []
    try:
        return [(m["type"].rpartition(".")[2], str(m.get("path", ""))) for m in json.loads(file.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise SetupError(f"cannot read {file} as a list of modules: {error!r}") from None


def _mode(file: Path) -> str:
    settings = read_json(file)
    switches = {switch: mode for mode, switch in MODES.items()}
    on = [
        key.removeprefix("pooling_mode_")
        for key, on in settings.items()
        if key.startswith("pooling_mode_") and on
    ]
    modes = settings.get("pooling_mode", [switches.get(switch, switch) for switch in on] or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    if len(modes) != 1 or str(modes[0]) not in MODES:
        raise SetupError(
            f"{file} asks for the pooling {modes}, but exactly one of {', '.join(MODES)} is supported"
        )
    return modes[0]
