"""From a model's name and settings to its weights on the device. What cannot work is refused before them."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from llguidance import LLTokenizer

from tandem.config.engine import EngineSettings, check_speculation
from tandem.config.errors import SetupError
from tandem.config.sharding import Sharding
from tandem.layers.formats import choose_format
from tandem.layers.parts import Parts
from tandem.layers.rotary import context_limit, stretch
from tandem.models.base import Model
from tandem.models.pooled import Pooled, PooledMaker
from tandem.models.registry import Make, read_config
from tandem.parallel.ranks import Ranks
from tandem.runner import memory
from tandem.runner.adapters import check_adaptable
from tandem.runner.cuts import measure_rank
from tandem.runner.kernel_cache import use_kernel_cache
from tandem.runner.page_layout import check_cache_type
from tandem.runner.residence import Origin, fill_parts, open_checkpoint
from tandem.runner.speculation.load import Draft, Target, check_draft, load_draft
from tandem.runner.stages.grammar_compiler import load_vocabulary
from tandem.weights.checkpoint import untie_own_head
from tandem.weights.identity import config_digest
from tandem.weights.source import model_folder, read_json
from tandem_kernels.suite import TORCH, TRITON, Suite

log = logging.getLogger(__name__)
Progress = Callable[[str], None]


class Loaded(NamedTuple):
    model: Model | Pooled
    parts: Parts
    context: int
    origin: Origin
    vocabulary: "Future[LLTokenizer] | None"  # for grammars, if the rank samples
    whole: Parts  # the measures of the model on one rank
    limit: int  # the model's own context, whatever the settings
    draft: Draft | None = None  # if the rank samples


def load_model(name: str, settings: EngineSettings, progress: Progress, ranks: Ranks | None = None) -> Loaded:
    ranks = ranks or Ranks()
    if Sharding.of(settings) != ranks.sharding:
        raise SetupError("this runs on one rank: leave --tp, --pp, --dp and --ep out, or use `tandem serve`")
    check_speculation(settings)
    device = choose_device(settings)
    if device.type == "cuda":
        use_kernel_cache(settings.kernel_cache)
        # On the default stream, steps would wait for Mooncake's copies.
        torch.cuda.set_stream(torch.cuda.Stream())
    kernels = _kernels(device, settings)
    progress("reading the config")
    folder = model_folder(name, weights=False)
    make, config = read_config(folder, settings.trust_remote_code)
    dtype, context = _dtype(config, device, settings), _context(make, config, settings)
    format = choose_format(folder, settings)

    def measure(ranks: Ranks) -> tuple[object, Parts]:
        parts = Parts(torch.device("meta"), dtype, kernels, format, ranks, settings.redundant_experts)
        return make(config, 1, parts), parts

    unsplit, whole = measure(Ranks())
    check_adaptable(unsplit, config, settings)
    check_cache_type(whole, settings)
    check_draft(Target(unsplit, config, folder, whole), settings)
    if settings.quantization and not any(target.dtype == torch.uint8 for target in whole.targets.values()):
        raise SetupError(
            "none of this model's matrices can be quantised: leave `engine.quantization` (--quantization) out"
        )
    memory.check_weights_fit(measure_rank(measure, ranks, unsplit, whole).weight_bytes, device, settings)
    ranks.each(0)  # no rank goes on to its weights while another may refuse

    progress("fetching the weights")
    folder = model_folder(name, weights=True)
    format = choose_format(folder, settings)  # now the tensors say which matrices are quantised
    parts = Parts(device, dtype, kernels, format, ranks, redundant_experts=settings.redundant_experts)
    untie_own_head(config, folder)
    parts.adapted = bool(settings.lora_slots)
    model = make(config, context, parts)
    stored = open_checkpoint(folder, parts.targets)
    # Now, since it holds the GIL for most of a second, which would stall every stream later.
    vocabulary = None
    if ranks.leads and not isinstance(model, Pooled):
        vocabulary = ThreadPoolExecutor(1, "vocabulary").submit(load_vocabulary, folder, model.vocab_size)
    fill_parts(parts, stored, lambda share: progress(f"loading the weights, {share:.0%}"))
    meaning: tuple[object, ...] = (dtype, *format.meaning, config_digest(read_json(folder / "config.json")))
    if softmaxes := [layer.softmax for layer in whole.attentions]:
        rope = getattr(config, "rope_parameters", None) or {}
        meaning += (sorted(rope.items()), softmaxes)  # which the settings can change too
    limit = make.context_limit(config) if isinstance(make, PooledMaker) else context_limit(config)
    draft = (
        load_draft(Target(model, config, folder, parts), context, settings, progress) if ranks.leads else None
    )
    unused = frozenset(stored.tensors.keys() - parts.targets.keys())
    origin = Origin(folder, stored.digest, unused, str(meaning), draft.digest if draft else "")
    return Loaded(model, parts, context, origin, vocabulary, whole, limit, draft)


def _context(make: Make | PooledMaker, config: Any, settings: EngineSettings) -> int:
    if isinstance(make, PooledMaker):
        limit = make.context_limit(config)
        usual = min(limit, make.trained_context() or limit)
    else:
        usual = limit = context_limit(config)
        if (settings.max_model_len or 0) > usual and (limit := stretch(config) or usual) > usual:
            log.warning("every request gets the long context's angles, even within %d tokens", usual)
    if (settings.max_model_len or 0) > limit:
        raise SetupError(
            f"the model's context is {limit} tokens: lower `engine.maxModelLen` (--max-model-len)"
        )
    return settings.max_model_len or min(usual, settings.kv_tokens or usual)


def choose_device(settings: EngineSettings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise SetupError(
            f"the device is cuda, but {cause}: set `engine.device: cpu` (--device cpu) to go without"
        )
    if torch.cuda.get_device_capability()[0] < 8:
        raise SetupError(
            f"the {torch.cuda.get_device_name()} is too old: Tandem needs an Ampere GPU or later, "
            "or `engine.device: cpu` (--device cpu)"
        )
    return torch.device("cuda", torch.cuda.current_device())


def _kernels(device: torch.device, settings: EngineSettings) -> Suite:
    if device.type == "cuda" or (settings.attention == "triton" and triton.knobs.runtime.interpret):
        return TRITON
    if settings.attention not in ("auto", "torch"):
        raise SetupError(
            f"{settings.attention} attention needs a GPU: leave `engine.attention` (--attention) out"
        )
    return TORCH


def _dtype(config: Any, device: torch.device, settings: EngineSettings) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
