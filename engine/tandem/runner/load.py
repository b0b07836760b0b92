"""From a model's name and settings to a runner that is ready for its first step."""

import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import xxhash

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.backends import flashinfer
from tandem.layers.backends.base import Backend, Entries
from tandem.layers.backends.plain import PlainBackend
from tandem.layers.backends.triton import TritonBackend
from tandem.layers.parts import Parts
from tandem.layers.rotary import context_limit
from tandem.models.base import Model
from tandem.models.registry import read_config
from tandem.protocol.messages import Sampling
from tandem.protocol.status import Capacity
from tandem.runner import memory, tuning
from tandem.runner.forward import Forward, sizes_up_to
from tandem.runner.kernel_cache import use_kernel_cache
from tandem.runner.runner import Runner
from tandem.runner.state import DeviceState
from tandem.scheduler.step import Admission, Step
from tandem.weights import checkpoint
from tandem.weights.identity import weights_digest
from tandem.weights.source import model_folder
from tandem_kernels.suite import TORCH, TRITON, Suite

log = logging.getLogger(__name__)
Progress = Callable[[str], None]
PAGE_SIZE = {"cuda": 64, "cpu": 16}
TILE_TOKENS = {"cuda": 256, "cpu": 1}
STEP_TOKENS = {"cuda": 8192, "cpu": 512}


class Loaded(NamedTuple):
    model: Model
    parts: Parts
    context: int
    identity: str  # of all that decides what a page's bytes mean


def load_runner(model: str, settings: EngineSettings, progress: Progress) -> Runner:
    """Call it on the thread that will launch the steps."""
    return make_runner(load_model(model, settings, progress), settings, progress)


def load_model(name: str, settings: EngineSettings, progress: Progress) -> Loaded:
    device = choose_device(settings)
    if device.type == "cuda":
        use_kernel_cache(settings.kernel_cache)
        torch.cuda.set_stream(
            torch.cuda.Stream()
        )  # on the default one, steps would wait for Mooncake's copies
    kernels = _kernels(device, settings)
    progress("reading the config")
    make, config = read_config(model_folder(name, weights=False))
    dtype, limit = _dtype(config, device, settings), context_limit(config)
    context = settings.max_model_len or min(limit, settings.kv_tokens or limit)
    if context > limit:
        raise SetupError(
            f"the model's context is {limit} tokens: lower `engine.maxModelLen` (--max-model-len)"
        )
    measure = Parts(torch.device("meta"), dtype, kernels)
    make(config, 1, measure)
    memory.check_weights_fit(measure.weight_bytes, device, settings)

    progress("fetching the weights")
    stored = checkpoint.stored_tensors(checkpoint.weight_files(model_folder(name, weights=True)))
    parts = Parts(device, dtype, kernels)
    model = make(config, context, parts)
    if device.type == "cuda":
        torch.cuda.synchronize()  # the readers' streams write into memory that this one may have used
    checkpoint.fill(parts.targets, stored, lambda share: progress(f"loading the weights, {share:.0%}"))
    windows = [layer.window for layer in parts.attentions]
    meaning = (dtype, sorted(config.rope_parameters.items()), config.rms_norm_eps, windows)
    return Loaded(model, parts, context, f"{weights_digest(stored)} {meaning}")


def make_runner(loaded: Loaded, settings: EngineSettings, progress: Progress) -> Runner:
    model, parts, context, identity = loaded
    device, kernels, shape = parts.device, parts.kernels, parts.attentions[0].shape
    page_size, step_tokens = PAGE_SIZE[device.type], settings.step_tokens or STEP_TOKENS[device.type]
    rows = min(settings.max_running, step_tokens)
    state = DeviceState(rows, context, page_size, step_tokens, model.vocab_size, device, kernels)
    backend = _backend(parts, state, page_size, settings, progress)

    page_shape = (len(parts.attentions), 2, shape.kv_heads, page_size, shape.head_dim)
    page_bytes = int(np.prod(page_shape)) * parts.dtype.itemsize
    free = memory.free_bytes(device, settings) - _working_bytes(loaded, rows, step_tokens)
    pages, longest = memory.size_cache(free, page_bytes, page_size, context, device, settings)
    if longest < context:
        log.warning("the cache holds %d tokens, so requests are limited to that, not %d", longest, context)
    # FlashInfer may load past a request's last key, so a GPU's pages start finite. A CPU's stay untouched.
    allocate = torch.zeros if device.type == "cuda" else torch.empty
    pool = allocate(pages, *page_shape, dtype=parts.dtype, device=device)

    fingerprint = xxhash.xxh3_128_hexdigest(f"{identity} {page_shape}".encode())
    capacity = Capacity(
        fingerprint, longest, model.vocab_size, page_size, pages, rows, step_tokens, TILE_TOKENS[device.type]
    )
    forward = Forward(model, state, pool.unbind(1))
    runner = Runner(capacity, pool, state, backend, forward, kernels)
    if device.type == "cuda":
        progress("preparing kernels")
        if not tuning.apply_tuning(parts.linears, _tuning_file(device, settings)):
            log.info("matrix kernels are not tuned for this model and GPU: `tandem warmup MODEL` does that")
        _trial_step(runner, 1)
        if backend.replayable:
            _clear_step(state, backend, step_tokens)
            forward.capture(
                backend.replayable, step_tokens, lambda share: progress(f"capturing graphs, {share:.0%}")
            )
        _trial_step(runner, min(step_tokens, longest - 1))
    return runner


def tune_products(loaded: Loaded, settings: EngineSettings) -> tuning.Timings:
    """Time the matrix methods at each size that a step is padded to, for every later start on such a GPU."""
    step_tokens = settings.step_tokens or STEP_TOKENS["cuda"]
    by_entries = sizes_up_to(min(settings.max_running, step_tokens))
    by_tokens = sorted({*sizes_up_to(step_tokens), step_tokens // 2 or 1, step_tokens})
    linears = loaded.parts.linears
    file = _tuning_file(loaded.parts.device, settings)
    return tuning.tune(linears[:-1], by_tokens, file) | tuning.tune(linears[-1:], by_entries, file)


def _tuning_file(device: torch.device, settings: EngineSettings) -> Path:
    return tuning.tuning_file(use_kernel_cache(settings.kernel_cache), device)


def choose_device(settings: EngineSettings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise SetupError(
            f"the device is cuda, but {cause}: set `engine.device: cpu` (--device cpu) to go without"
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
    half = config.dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] < 8
    return torch.float16 if half else torch.bfloat16


def _backend(
    parts: Parts, state: DeviceState, page_size: int, settings: EngineSettings, progress: Progress
) -> Backend:
    if settings.attention == "torch" or parts.kernels is TORCH:
        return PlainBackend(state.rows.pages)
    shape = parts.attentions[0].shape
    ours = TritonBackend(shape, page_size, state.rows, state.inputs, state.words)
    if settings.attention == "triton":
        return ours
    if importlib.util.find_spec("flashinfer") is None:
        obstacle = "it is not installed"
    elif parts.dtype not in flashinfer.DTYPES or shape.head_dim not in flashinfer.HEAD_DIMS:
        obstacle = f"it has no kernel for {parts.dtype} and heads of {shape.head_dim}"
    elif any(layer.window and layer.window < state.rows.tokens.shape[1] for layer in parts.attentions):
        obstacle = "the model has sliding windows"
    else:
        try:
            progress("preparing FlashInfer (minutes the first time; `tandem warmup` does it ahead)")
            flashinfer.build(
                torch.cuda.get_device_capability(parts.device)[0], [parts.dtype], [shape.head_dim]
            )
            return flashinfer.FlashInferBackend(ours, shape, page_size, parts.dtype, parts.device)
        except (ImportError, RuntimeError, OSError) as error:
            obstacle = f"its kernels did not build ({str(error).strip().partition(chr(10))[0]})"
    if settings.attention == "flashinfer":
        raise SetupError(
            f"FlashInfer cannot be used, as {obstacle}: leave `engine.attention` (--attention) out"
        )
    log.warning("Triton attention serves in place of FlashInfer, as %s", obstacle)
    return ours


def _working_bytes(loaded: Loaded, rows: int, step_tokens: int) -> int:
    """A full step's activations and logits, twice over for the allocator's gaps and the graphs' own."""
    widths = sorted({linear.product.weight.shape[0] for linear in loaded.parts.linears[:-1]})
    values = step_tokens * (widths[-1] * 3 // 2 + 4 * widths[0]) + rows * loaded.model.vocab_size
    return 2 * values * loaded.parts.dtype.itemsize


def _trial_step(runner: Runner, tokens: int) -> None:
    """Run a prompt through, so that no request waits for a kernel to load or memory to be mapped."""
    pages = list(range(-(-tokens // runner.capacity.page_size)))
    admission = Admission(0, bytes(4 * tokens), tokens, 0, Sampling(repetition_penalty=1.1))
    runner.launch(Step([admission], [(0, 0, pages)], [0], [0], [tokens])).tokens()


def _clear_step(state: DeviceState, backend: Backend, step_tokens: int) -> None:
    """Leave a step of padding alone on the device, which can run at any size and writes no page."""
    backend.plan(Entries(*np.zeros((4, 0), np.int32)), state.host_pages, step_tokens, state.write)
    state.flush()
    state.last.zero_()
    state.inputs.slots.fill_(-1)
