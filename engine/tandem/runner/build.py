"""From a loaded model to a runner that is ready for its first step: rows, pages, stages and graphs."""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from msgspec.structs import replace

from tandem.config.engine import EngineSettings
from tandem.layers.backends.choose import choose_backend
from tandem.layers.parts import Parts
from tandem.models.base import Model
from tandem.models.bert import Bert
from tandem.models.pooled import Pooled, Pooler
from tandem.models.vision.clip import Clip
from tandem.models.vision.seeing import Seeing
from tandem.parallel.crew import Crew
from tandem.parallel.experts.setup import start_experts
from tandem.parallel.join import join
from tandem.protocol.options import Abilities
from tandem.protocol.status import Capacity
from tandem.runner import memory, tuning
from tandem.runner.adapters import AdapterBackend, AdapterStore, plan_words
from tandem.runner.forward import Forward, sizes_up_to
from tandem.runner.groups import group_layers
from tandem.runner.kernel_cache import use_kernel_cache
from tandem.runner.load import Loaded, Progress, load_model
from tandem.runner.media import MediaBackend, media_bytes, spare_tokens
from tandem.runner.page_layout import allocate_pages, page_layout
from tandem.runner.planner import Planner
from tandem.runner.pooling import PoolingRunner, clip_trunk, decoder_trunk, encoder_trunk
from tandem.runner.replica import follow, lead
from tandem.runner.residence import Residence
from tandem.runner.runner import BaseRunner, Runner
from tandem.runner.speculation.costs import measure_costs
from tandem.runner.speculation.drafters import Repeater
from tandem.runner.speculation.leaves import Leaves
from tandem.runner.speculation.setup import DraftSetup, most_draws
from tandem.runner.speculation.verifier import Verifier
from tandem.runner.stages.base import Stage
from tandem.runner.stages.bias import LogitBias, MinTokens
from tandem.runner.stages.grammar import Grammars
from tandem.runner.stages.grammar_compiler import Compiler
from tandem.runner.stages.hidden import HiddenStates
from tandem.runner.stages.logprobs import SLICE_BYTES_PER_LOGIT, SLICE_ROWS, Logprobs, PromptLogprobs
from tandem.runner.stages.pipeline import Pipeline
from tandem.runner.stages.processors import Processors
from tandem.runner.state import DeviceState

log = logging.getLogger(__name__)
MakePipeline = Callable[[Model], Pipeline]
PAGE_SIZE = {"cuda": 64, "cpu": 16}
TILE_TOKENS = {"cuda": 256, "cpu": 1}
STEP_TOKENS = {"cuda": 8192, "cpu": 512}
SMALL_MODEL_BYTES = 2 << 30
TUNED_FROM_BYTES = 1 << 29  # a smaller model's steps are mostly launches, whatever the kernels


class Layout(NamedTuple):
    """What a rank has on its device."""

    planner: Planner
    residence: Residence
    capacity: Capacity


def load_runner(model: str, settings: EngineSettings, progress: Progress) -> BaseRunner:
    """Call it on the thread that will launch the steps."""
    return make_runner(load_model(model, settings, progress), settings, progress)


def load_rank(model: str, settings: EngineSettings, progress: Progress, crew: Crew, host: str) -> BaseRunner:
    """The same for each rank of a worker, with rank 0 at `host`. For a follower it never returns."""
    ranks = join(crew, host, settings.device != "cpu" and torch.cuda.is_available(), settings)
    loaded = load_model(model, settings, progress, ranks)
    if not crew.sharding.splits_model:
        return make_runner(loaded, settings, progress)
    decoder = cast(Model, loaded.model)
    planner, residence, capacity = _lay_out(loaded, decoder, settings, progress)
    if residence.adapters:
        residence.adapters.join(crew, ranks)
    if not ranks.leads:
        crew.become_ready()
        follow(crew, decoder, capacity.step_tokens, residence, planner, progress)
    return _generator(
        loaded, Layout(planner, residence, capacity), partial(lead, crew, decoder), settings, progress
    )


def make_runner(loaded: Loaded, settings: EngineSettings, progress: Progress) -> BaseRunner:
    model, pooler = loaded.model if isinstance(loaded.model, Pooled) else (loaded.model, None)
    if isinstance(model, Bert | Clip):
        assert pooler
        return _encoder_runner(loaded, model, pooler, settings)
    planner, residence, capacity = layout = _lay_out(loaded, model, settings, progress)
    if pooler:
        capacity = replace(capacity, abilities=pooler.abilities)
        return PoolingRunner(capacity, residence, partial(decoder_trunk, model, planner), pooler)

    def alone(capacity: Capacity, residence: Residence, planner: Planner, stages: MakePipeline) -> Runner:
        return Runner(capacity, residence, planner, stages(model))

    return _generator(loaded, layout, alone, settings, progress)


def choose_step_tokens(whole: Parts, device: torch.device, settings: EngineSettings) -> int:
    """A full step is launched op by op. A small model's must be longer, or its GPU would wait for that."""
    is_small = device.type == "cuda" and whole.weight_bytes < SMALL_MODEL_BYTES
    return settings.step_tokens or STEP_TOKENS[device.type] * (2 if is_small else 1)


def _lay_out(loaded: Loaded, model: Model, settings: EngineSettings, progress: Progress) -> Layout:
    """Every rank of a worker gets as many pages as the one with the least room."""
    parts, context, ranks = loaded.parts, loaded.context, loaded.parts.ranks
    device, kernels, vocab = parts.device, parts.kernels, model.vocab_size
    page_size, step_tokens = PAGE_SIZE[device.type], choose_step_tokens(loaded.whole, device, settings)
    rows = min(settings.max_running, step_tokens)
    draws = most_draws(rows, step_tokens, context, settings)
    models = [parts, loaded.draft.parts] if loaded.draft else [parts]
    groups, depth, places = grouping = group_layers(parts.attentions, loaded.limit, settings)
    layers, origin = 0, loaded.origin
    if groups.windowed:
        layers, origin = depth, origin._replace(meaning=f"{origin.meaning} {tuple(grouping)}")
    layouts = [page_layout(each, page_size, settings, layers) for each in models]
    page_bytes = sum(layout.nbytes for layout in layouts)
    generates = not isinstance(loaded.model, Pooled)
    for each in models:
        if device.type == "cuda" and generates and each.weight_bytes > TUNED_FROM_BYTES:
            progress("tuning kernels (seconds the first time; `tandem warmup` does it ahead)")
            _tune_products(each, step_tokens, settings)
    experts = start_experts(parts)
    # Rows take memory by the context, so they are made no longer than any cache could be.
    room = step_tokens + spare_tokens(model)
    need = memory.Need(page_bytes, page_size, groups, room)
    row_tokens = min(
        context, need.longest(memory.free_bytes(device, settings) // page_bytes, context) + page_size
    )
    sampled, more = vocab if ranks.leads else 1, plan_words(room, settings)
    state = DeviceState(draws, row_tokens, page_size, room, sampled, device, kernels, more, groups.total)
    parts.padding = state.inputs.slots[0]
    if settings.draft_branches > 1:
        state.inputs = state.inputs._replace(lifts=state.words(len(parts.padding)))
    for layer, (group, _) in zip(parts.attentions, places, strict=True):
        layer.join(group, group * state.table_words)
    backend = choose_backend(parts, state, page_size, settings, progress)
    adapters = None
    if settings.lora_slots:
        backend = adapted = AdapterBackend(backend, state, settings.lora_slots)
        adapters = AdapterStore(parts, loaded.whole, adapted.tiles, settings)
    media = MediaBackend(backend, model, state, parts) if isinstance(model, Seeing) else None
    drafting = loaded.draft and DraftSetup(loaded.draft, model, state, page_size, settings, progress)

    free = memory.free_bytes(device, settings) - media_bytes(model, parts)
    free -= sum(_working_bytes(each, vocab, draws, step_tokens) for each in models)
    pages, longest = memory.size_cache(free, need, context, device, settings)
    pages, longest = min(ranks.each(pages)), min(ranks.each(min(longest, row_tokens)))
    if longest < context:
        log.warning("the cache holds %d tokens, so requests are limited to that, not %d", longest, context)
    values, pools = allocate_pages(pages, layouts, device)

    whole_page = page_layout(loaded.whole, page_size, settings, layers)
    residence = Residence(parts, pools[0], origin, whole_page.shape, values)
    sizes = longest, vocab, page_size, pages, rows, step_tokens, TILE_TOKENS[device.type]
    capacity = Capacity(residence.fingerprint, *sizes, origin=residence.digest, stages=ranks.sharding.pp)
    residence.adapters, capacity = (
        adapters,
        replace(capacity, adapter_slots=settings.lora_slots or 0, groups=groups),
    )
    if drafting:
        model = drafting.target_model
    if media:
        model, backend, residence.encoded = media.model, media, media.encoded
        capacity = replace(capacity, abilities=Abilities(sight=media.sight))
    caches = tuple(pools[0][:, place] for _, place in places)
    planner = Planner(state, backend, Forward(model, state, caches), kernels, page_size, experts)
    if settings.draft_branches > 1:
        planner.leaves = Leaves(state, pools[0])
    if settings.speculate and ranks.leads:
        drafter = drafting.drafter(pools[1], step_tokens) if drafting else Repeater(state, kernels)
        planner.sampler = Verifier(state, kernels, drafter, planner.leaves)
    return Layout(planner, residence, capacity)


def _generator(
    loaded: Loaded,
    layout: Layout,
    make: Callable[[Capacity, Residence, Planner, MakePipeline], Runner],
    settings: EngineSettings,
    progress: Progress,
) -> Runner:
    (planner, residence, capacity), vocabulary = layout, loaded.vocabulary
    assert vocabulary
    processors, vocab, device = Processors(), capacity.vocab_size, loaded.parts.device
    draws = len(planner.state.last)

    def pipeline(model: Model) -> Pipeline:
        cuda, masks = device.type == "cuda", planner.kernels.apply_masks
        stages: list[Stage[Any]] = [
            HiddenStates(model),
            PromptLogprobs(model, device),
            Logprobs(vocab, planner.state.rows.tokens),
            LogitBias(vocab),
            processors,
            MinTokens(vocab),
            Grammars(Compiler(vocabulary), vocab, draws, cuda, masks),
        ]
        return Pipeline(stages, bool(settings.speculate))

    capacity = replace(capacity, abilities=replace(capacity.abilities, processors=processors.names))
    runner = make(capacity, residence, planner, pipeline)
    runner.warm_up(progress)
    wait([vocabulary])
    if settings.speculate:
        progress("timing drafts")
        costs = measure_costs(runner, settings.draft_tokens, draws, settings.draft_branches - 1)
        runner.capacity = replace(capacity, speculation=costs)
    return runner


def _encoder_runner(
    loaded: Loaded, model: Bert | Clip, pooler: Pooler, settings: EngineSettings
) -> PoolingRunner:
    """An encoder caches nothing, so its pages hold nothing, and there are enough for every row."""
    parts, context = loaded.parts, loaded.context
    step_tokens = max(context, choose_step_tokens(loaded.whole, parts.device, settings))
    rows = min(settings.max_running, step_tokens)
    pool = torch.zeros(4 * rows, 16, dtype=torch.uint8, device=parts.device)
    residence = Residence(parts, pool, loaded.origin)
    sizes = context, model.vocab_size, context, len(pool), rows, step_tokens
    capacity = Capacity(residence.fingerprint, *sizes, abilities=pooler.abilities, origin=residence.digest)
    if isinstance(model, Clip):
        return PoolingRunner(capacity, residence, partial(clip_trunk, model), pooler)
    return PoolingRunner(capacity, residence, partial(encoder_trunk, model, parts.device), pooler)


def _tune_products(parts: Parts, step_tokens: int, settings: EngineSettings) -> None:
    """Choose the matrix methods for each size that a step is padded to. The first start has to time them."""
    by_tokens = sorted({*sizes_up_to(step_tokens), *(step_tokens // part or 1 for part in (4, 2, 1))})
    sizes = dict.fromkeys(parts.linears, by_tokens)
    if parts.head:
        sizes[parts.head] = sizes_up_to(min(settings.max_running, step_tokens))
    tuning.tune(sizes, tuning.tuning_file(use_kernel_cache(settings.kernel_cache), parts.device))


def _working_bytes(parts: Parts, vocab_size: int, rows: int, step_tokens: int) -> int:
    """A full step's activations and logits, twice over for the allocator's gaps and the graphs' own.

    Beside them, what stages hold at most: the logits again, the same in fp32, and a slice being scored.
    """
    size = parts.dtype.itemsize
    for_stages = vocab_size * (rows * (size + 4) + SLICE_ROWS * SLICE_BYTES_PER_LOGIT)
    return 2 * (step_tokens * parts.token_values + rows * vocab_size) * size + for_stages
