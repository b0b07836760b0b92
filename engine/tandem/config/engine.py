"""A worker's settings: `spec.engine` of an InferenceService, and flags of `tandem serve`."""

from typing import Literal

from pydantic import Field

from tandem.config.base import Settings
from tandem.config.errors import SetupError

Role = Literal["prefill", "decode", "mixed"]
WritePolicy = Literal["through", "back", "selective"]
MOST_DRAFT_TOKENS, MOST_TREE_TOKENS = 8, 16


class EngineSettings(Settings):
    """How a worker runs the model. A field left out is chosen from the hardware and the model."""

    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="Where the model runs.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto",
        description="Type of weights and activations. `auto` is the checkpoint's on a GPU, float32 on a CPU.",
    )
    quantization: Literal["fp8", "int8", "int4"] | None = Field(
        None,
        description="Quantise the weights as they load. A quantised checkpoint needs no setting.",
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="Type of the cache. `auto` is `dtype`, and `fp8` holds nearly twice the tokens."
    )
    max_model_len: int | None = Field(
        None, ge=2, description="Most tokens in a request, prompt and output together. Default: the model's."
    )
    kv_tokens: int | None = Field(
        None, ge=2, description="Usable tokens of a worker's device cache. Default: what free memory holds."
    )
    window_cache: bool = Field(
        True,
        description="Layers that see only a window give up the pages behind it, where the model has any.",
    )
    host_cache_gb: float | None = Field(
        None,
        ge=0,
        le=1_000_000,
        description="GiB of main memory that keep pages for a worker, or for each of its `dp` replicas; "
        "0 turns the host tier off. Default: on a GPU, twice the device cache, "
        "up to a quarter of free memory.",
    )
    host_cache_ratio: float | None = Field(
        None,
        ge=0,
        le=1_000_000,
        description="The host tier as a multiple of the device cache, unless given in GiB.",
    )
    host_cache_write: WritePolicy = Field(
        "through",
        description="When pages are copied to the host tier: when their request ends (`through`), "
        "when they are evicted (`back`), or once they were hit (`selective`).",
    )
    disk_cache_dir: str | None = Field(
        None,
        min_length=1,
        description="Folder of the disk tier, which outlives a worker. Default: no disk tier.",
    )
    disk_cache_gb: float = Field(
        32,
        gt=0,
        le=1_000_000,
        description="GiB of disk that the pages of a worker, or of each of its `dp` replicas, may take.",
    )
    profile_dir: str | None = Field(
        None, min_length=1, description="Folder that `/admin/profile` writes to. Default: profiling is off."
    )
    gpu_memory_fraction: float = Field(
        0.94, gt=0, le=1, description="Share of the GPU's memory that one worker may take."
    )
    tp: int = Field(
        1, ge=1, le=256, description="Tensor parallelism: ranks that share each layer's heads and matrices."
    )
    pp: int = Field(1, ge=1, le=256, description="Pipeline parallelism: stages that share the layers.")
    dp: int = Field(
        1, ge=1, le=1024, description="Data parallelism: replicas with requests and a cache of their own."
    )
    ep: int = Field(
        1, ge=1, description="Expert parallelism: 1, or tp x dp to spread the experts over a stage's ranks."
    )
    redundant_experts: int = Field(
        0,
        ge=0,
        le=4096,
        description="With `ep`: spare slots in each layer, which take copies of the busiest experts.",
    )
    lora_slots: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="LoRA adapters that the device holds at once. Any more wait in host memory. "
        "Default: no adapters, or with `--lora` one for each, from 4 to 32.",
    )
    lora_rank: int | None = Field(
        None,
        ge=1,
        le=512,
        description="Highest rank of an adapter. Default: 16, or the highest of those given with `--lora`.",
    )
    speculate: Literal["ngram", "draft", "eagle", "mtp"] | None = Field(
        None,
        description="Where drafts come from: the request's own text (`ngram`), a small model (`draft`), "
        "an EAGLE or EAGLE-3 head (`eagle`), or DeepSeek's next-token layer (`mtp`). Default: none.",
    )
    draft_model: str | None = Field(
        None, min_length=1, description="For `draft` and `eagle`: a hub id, or a folder that workers can see."
    )
    draft_tokens: int = Field(
        4, ge=1, le=MOST_DRAFT_TOKENS, description="Longest draft. Each step takes the length that pays best."
    )
    draft_branches: int = Field(
        1,
        ge=1,
        le=4,
        description="Guesses for each position of a draft. Above 1, drafts are trees where that pays.",
    )
    max_running: int = Field(512, ge=1, le=4096, description="Most requests that a worker runs at once.")
    step_tokens: int | None = Field(
        None,
        ge=1,
        description="Most tokens computed in one step. Default: 8192 on a GPU, or 16384 for a model under "
        "2 GiB; 512 on a CPU.",
    )
    attention: Literal["auto", "flashinfer", "triton", "torch"] = Field(
        "auto", description="Attention backend. `auto` is the first of these that works on the device."
    )
    trust_remote_code: bool = Field(
        False, description="Run the Python code in a checkpoint whose architecture is known in no other way."
    )
    kernel_cache: str | None = Field(
        None, description="Folder of compiled kernels, as `tandem warmup` fills it. Default: ~/.cache/tandem."
    )


def check_speculation(engine: EngineSettings) -> None:
    if engine.speculate in ("draft", "eagle") and not engine.draft_model:
        raise SetupError(f"speculating with {engine.speculate} needs `engine.draftModel` (--draft-model)")
    if engine.draft_model and engine.speculate not in ("draft", "eagle"):
        raise SetupError("a draft model needs `engine.speculate` (--speculate) to be draft or eagle")
    if engine.draft_branches > 1 and engine.speculate in (None, "ngram"):
        raise SetupError("a draft tree needs `engine.speculate` (--speculate) to be draft, eagle or mtp")
    if engine.draft_tokens * engine.draft_branches > MOST_TREE_TOKENS:
        raise SetupError(
            f"a draft tree has at most {MOST_TREE_TOKENS} tokens: "
            "lower `engine.draftTokens` (--draft-tokens) or `engine.draftBranches` (--draft-branches)"
        )
    if engine.speculate and engine.pp > 1:
        raise SetupError("a pipeline cannot speculate: leave `engine.speculate` or `engine.pp` out")


def check_same_pages(prefill: EngineSettings, decode: EngineSettings) -> None:
    """Or no request would ever be split."""
    first, second = (
        (e.quantization, e.kv_cache_dtype, e.window_cache, e.draft_model, e.speculate == "mtp")
        for e in (prefill, decode)
    )
    if first != second or len({prefill.dtype, decode.dtype} - {"auto"}) > 1:
        raise ValueError(
            "prefill and decode could not share pages: set dtype, quantization, kvCacheDtype, windowCache, "
            "draftModel and `speculate: mtp` in engine, for both"
        )
