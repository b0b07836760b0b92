"""How much memory a worker has, and how many pages that gives."""

import contextlib
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

import torch

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.protocol.groups import Groups

GIB = 1 << 30
CUDA_OVERHEAD = GIB  # the context, libraries and graphs, which torch does not count
STAGING = GIB  # left to the tiers
CPU_CACHE_SHARE = 0.25  # of free memory: a CPU's is shared with everything else on the machine
SHORTEST_CONTEXT = 256  # a cache that holds less is of no use


def free_bytes(device: torch.device, settings: EngineSettings) -> int:
    """What this worker may still take for tensors."""
    if device.type != "cuda":
        return _free_host_bytes()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * settings.gpu_memory_fraction) - torch.cuda.memory_reserved(device) - CUDA_OVERHEAD
    return max(0, min(free - CUDA_OVERHEAD // 2, share) - STAGING)


def check_weights_fit(weight_bytes: int, device: torch.device, settings: EngineSettings) -> None:
    if weight_bytes > (free := free_bytes(device, settings)):
        way_out = (
            "use a larger GPU or a smaller model, or raise `engine.gpuMemoryFraction`"
            if device.type == "cuda"
            else "give it more memory, use a smaller model, or set `engine.dtype: bfloat16`"
        )
        raise SetupError(
            f"too little memory: the weights need {_size(weight_bytes)}, "
            f"and the {_name(device)} has {_size(free)} for this worker: {way_out}"
        )


class CacheSize(NamedTuple):
    pages: int
    context: int  # the longest request


class Need(NamedTuple):
    """What tokens take of the cache."""

    page_bytes: int
    page_size: int
    groups: Groups = Groups()
    chunk: int = 0  # the most tokens of a request in one step

    def of_tokens(self, tokens: int) -> int:
        """Pages, with every layer keeping all of them."""
        return -(-tokens // self.page_size) * self.groups.total

    def of_request(self, tokens: int) -> int:
        return self.groups.peak(tokens, self.chunk, self.page_size)

    def longest(self, pages: int, context: int) -> int:
        return max(0, bisect_right(range(context + 1), pages, key=self.of_request) - 1)


def size_cache(
    free: int, need: Need, context: int, device: torch.device, settings: EngineSettings
) -> CacheSize:
    """`free` bytes are there for the cache. The context shrinks to fit, unless the user chose it."""
    tokens, page_bytes = settings.kv_tokens, need.page_bytes
    if tokens is None:
        room = (free if device.type == "cuda" else int(free * CPU_CACHE_SHARE)) // page_bytes
        # More than the rows can fill serves as a prefix cache, but on a CPU it is not worth the memory.
        room = room if device.type == "cuda" else min(room, need.of_tokens(settings.max_running * context))
        tokens = settings.max_model_len or min(context, SHORTEST_CONTEXT)
        pages = max(room, need.of_request(tokens))
    elif tokens < (settings.max_model_len or 0):
        raise SetupError(
            f"a cache of {tokens} tokens cannot hold a request of {settings.max_model_len}: "
            "raise `engine.kvTokens` (--kv-tokens), or lower `engine.maxModelLen` (--max-model-len)"
        )
    else:
        pages, context = need.of_tokens(tokens), min(context, tokens)
    if pages * page_bytes > free:
        fits = max(0, free) // page_bytes
        fits = (
            fits // need.groups.total * need.page_size if settings.kv_tokens else need.longest(fits, tokens)
        )
        setting = (
            "`engine.kvTokens` (--kv-tokens)"
            if settings.kv_tokens
            else "`engine.maxModelLen` (--max-model-len)"
        )
        way_out = (
            f"lower {setting} to {fits}" if fits >= SHORTEST_CONTEXT else "use a smaller model or more memory"
        )
        raise SetupError(
            f"too little memory: a cache of {tokens} tokens needs {_size(pages * page_bytes)}, "
            f"and the {_name(device)} has {_size(max(0, free))} left after the weights: {way_out}"
        )
    return CacheSize(pages, need.longest(pages, context))


def _free_host_bytes() -> int:
    """The machine's available memory, or what is left under this container's limit if that is less."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable"].split()[0]) * 1024
    for folder, limit, used in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        with contextlib.suppress(OSError, ValueError, KeyError):  # the other cgroup version, or no limit
            group = Path("/sys/fs/cgroup", folder)
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free = min(free, int((group / limit).read_text()) - int(stat[used]))
    return max(0, free)


def _name(device: torch.device) -> str:
    return "GPU" if device.type == "cuda" else "machine"


def _size(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size >> 20} MiB"
