"""A worker's settings: `spec.engine` of an InferenceService, and flags of `tandem serve`."""

from typing import Literal

from pydantic import Field

from tandem.config.base import Settings

Role = Literal["prefill", "decode", "mixed"]


class EngineSettings(Settings):
    """How a worker runs the model. A field left out is chosen from the hardware and the model."""

    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="Where the model runs.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto",
        description="Type of weights and cache. `auto` is the checkpoint's on a GPU, float32 on a CPU.",
    )
    max_model_len: int | None = Field(
        None, ge=2, description="Most tokens in a request, prompt and output together. Default: the model's."
    )
    kv_tokens: int | None = Field(
        None, ge=2, description="Usable tokens of a worker's device cache. Default: what free memory holds."
    )
    gpu_memory_fraction: float = Field(
        0.94, gt=0, le=1, description="Share of the GPU's memory that one worker may take."
    )
    max_running: int = Field(512, ge=1, le=4096, description="Most requests that a worker runs at once.")
    step_tokens: int | None = Field(
        None, ge=1, description="Most tokens computed in one step. Default: 8192 on a GPU, 512 on a CPU."
    )
    attention: Literal["auto", "flashinfer", "triton", "torch"] = Field(
        "auto", description="Attention backend. `auto` is the first of these that works on the device."
    )
    kernel_cache: str | None = Field(
        None, description="Folder of compiled kernels, as `tandem warmup` fills it. Default: ~/.cache/tandem."
    )
