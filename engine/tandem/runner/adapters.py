"""A rank's adapters: in host memory, in slots on the device, and in each step's plan.

Reading and copying have a thread and a CUDA stream of their own, so no step waits for either. The scheduler
gives a slot away only when no step uses it, and uses it only once every rank has filled it.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np
import torch

from tandem.config.adapters import USUAL_RANK
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.attention import Attend
from tandem.layers.backends.base import Backend, Entries, Ints, Write
from tandem.layers.lora import SlotLayout, adaptable
from tandem.layers.parts import Parts
from tandem.models.decoder import Decoder
from tandem.parallel.crew import Crew
from tandem.parallel.link import Link
from tandem.parallel.messages import AdapterDone, AdapterJob
from tandem.parallel.ranks import Ranks
from tandem.runner import memory
from tandem.runner.state import DeviceState
from tandem.weights.adapter import Fit, Pair, read_adapter
from tandem_kernels.lora import NARROW_TOKENS, Tiles, cut_tiles, most_tiles


def check_adaptable(model: object, config: Any, settings: EngineSettings) -> None:
    if not settings.lora_slots:
        if settings.lora_rank:
            raise SetupError("`engine.loraRank` (--lora-rank) needs `engine.loraSlots` (--lora-slots)")
    elif not isinstance(model, Decoder):
        raise SetupError(
            "adapters need a text model that generates, of a family that Tandem has its own code for: "
            "leave `engine.loraSlots` (--lora-slots) and --lora out"
        )
    elif getattr(config, "turns_neighbours", False):
        raise SetupError("this GGUF file orders its heads' rows in a way of its own, which no adapter fits")


def _most_tiles(tokens: int, slots: int) -> int:
    return max(most_tiles(size, slots) for size in (tokens, min(tokens, NARROW_TOKENS)))


def plan_words(step_tokens: int, settings: EngineSettings) -> int:
    """What `AdapterBackend` takes of the device's state."""
    tokens = step_tokens + 16
    return tokens + 3 * _most_tiles(tokens, settings.lora_slots) + 8 if settings.lora_slots else 0


class AdapterBackend:
    """Wraps the attention backend, whose plan it extends."""

    def __init__(self, rest: Backend, state: DeviceState, slots: int) -> None:
        self.replayable, self._rest, self._slots, self._by_row = rest.replayable, rest, slots, state.slots
        tokens = len(state.inputs.tokens)
        self.tiles = Tiles(state.words(tokens), state.words(3 * _most_tiles(tokens, slots)).view(-1, 3))

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        slot_of = np.full(padded, -1, np.int32)
        used = np.repeat(self._by_row[entries.rows], entries.counts)
        slot_of[: len(used)] = used
        order, table = cut_tiles(slot_of, self._slots)
        write(self.tiles.order, order)
        write(self.tiles.table, table.ravel())
        return self._rest.plan(entries, pages, padded, write)


class AdapterStore:
    """The `Store` of `scheduler.adapters`. A leader's does each job on its followers too."""

    def __init__(self, parts: Parts, whole: Parts, tiles: Tiles, settings: EngineSettings) -> None:
        slots, rank, device = settings.lora_slots or 0, settings.lora_rank or USUAL_RANK, parts.device
        shapes = {name: share.shape for name, share in adaptable(whole).items()}
        self._fit = Fit(shapes, adaptable(parts), rank, parts.dtype)
        self._layout = layout = SlotLayout(parts, rank)
        needed, free = slots * layout.values * parts.dtype.itemsize, memory.free_bytes(device, settings)
        if needed > free:
            raise SetupError(
                f"{slots} adapters of rank {rank} need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} are "
                "free: lower `engine.loraSlots` (--lora-slots) or `engine.loraRank` (--lora-rank)"
            )
        self._slots = layout.allocate(slots, device=device)
        layout.attach(*self._slots, tiles)
        self._stream = None
        if device.type == "cuda":
            self._stream, self._staging = torch.cuda.Stream(device), layout.allocate(1, pin_memory=True)
            self._stream.wait_stream(torch.cuda.current_stream())  # which is still clearing the slots
        self._held: dict[str, dict[str, Pair]] = {}  # by digest
        self._thread = ThreadPoolExecutor(1, "adapters")
        self._followers: Sequence[Link] = ()

    def join(self, crew: Crew, ranks: Ranks) -> None:
        """For each rank of a replica that has several."""
        leader, *followers = ranks.pages.members
        if ranks.leads:
            self._followers = [crew.links[rank] for rank in followers]
        else:
            serve = crew.guarded(self._serve)
            threading.Thread(target=serve, args=(crew.links[leader],), name="adapters", daemon=True).start()

    def read(self, path: str, digest: str = "") -> "Future[str]":
        return self._thread.submit(self._everywhere, AdapterJob("read", digest, path))

    def put(self, slot: int, digest: str) -> "Future[str]":
        return self._thread.submit(self._everywhere, AdapterJob("put", digest, slot=slot))

    def drop(self, digest: str) -> None:
        self._thread.submit(self._everywhere, AdapterJob("drop", digest))

    def _serve(self, leader: Link) -> NoReturn:
        while True:
            job = leader.adapter_work.get()
            assert isinstance(job, AdapterJob)
            leader.send(self._do(job))

    def _everywhere(self, job: AdapterJob) -> str:
        for link in self._followers:
            link.send(job)
        answers = [self._do(job), *(link.adapter_work.get() for link in self._followers)]
        for answer in answers:
            assert isinstance(answer, AdapterDone)
            if answer.error or answer.digest != answers[0].digest:
                raise SetupError(answer.error or f"the worker's nodes see different files in {job.path}")
        return answers[0].digest

    def _do(self, job: AdapterJob) -> AdapterDone:
        try:
            if job.kind == "read":
                return AdapterDone(self._read(job.path, job.digest))
            if job.kind == "put":
                self._put(job.slot, self._held[job.digest])
            else:
                self._held.pop(job.digest, None)
        except SetupError as error:
            return AdapterDone(job.digest, str(error))
        except Exception as error:  # the streams must not pay for it
            return AdapterDone(job.digest, f"cannot {job.kind} an adapter: {error!r}")
        return AdapterDone(job.digest)

    def _read(self, path: str, wanted: str) -> str:
        digest, pairs = read_adapter(path, self._fit)
        if wanted not in ("", digest):
            raise SetupError(f"the adapter in {path} has changed since it was loaded: load it again")
        self._held[digest] = pairs
        return digest

    def _put(self, slot: int, pairs: dict[str, Pair]) -> None:
        values, used = (tensor[slot : slot + 1] for tensor in self._slots)
        if self._stream is None:
            return self._layout.fill(values, used, pairs)
        self._layout.fill(*self._staging, pairs)
        with torch.cuda.device(values.device), torch.cuda.stream(self._stream):
            values.copy_(self._staging[0], non_blocking=True)
            used.copy_(self._staging[1], non_blocking=True)
        self._stream.synchronize()
