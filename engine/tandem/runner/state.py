"""The state on the device that the host writes into: rows, and the plan of the coming step.

It all lives in one int32 tensor, so one kernel applies all of a step's changes. They are queued on the host,
and take effect in stream order: the step that is running never sees the next one's.
"""

import itertools

import numpy as np
import torch
import xxhash
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.backends.base import Ints
from tandem.protocol.media import Media
from tandem.scheduler.step import Admission
from tandem_kernels import sampling
from tandem_kernels.rows import RUN_WORDS, Inputs, Rows
from tandem_kernels.suite import Suite

PLAN_WORDS = 1 << 18  # room for attention plans, beside 16 words a token
PACKET_WORDS = 1 << 18  # a packet grows when a step needs more


class Packet:
    """Host memory that the device reads one step's changes from."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type == "cuda"
        self.read = torch.cuda.Event() if self._pinned else None
        self.make_room(PACKET_WORDS)

    def make_room(self, words: int) -> None:
        self.tensor = torch.empty(words, dtype=torch.int32, pin_memory=self._pinned)
        self.words = self.tensor.numpy()


class DeviceState:
    def __init__(
        self,
        rows: int,
        context: int,
        page_size: int,
        step_tokens: int,
        vocab: int,
        device: torch.device,
        kernels: Suite,
        more_words: int = 0,
        groups: int = 1,
    ) -> None:
        self.table_words = -(-context // page_size)
        if groups > 1:  # or kernels would be compiled for each table's alignment
            self.table_words += -self.table_words % 4
        pages = groups * self.table_words
        size = rows * (context + pages + sampling.WORDS + 6) + 16 * step_tokens + PLAN_WORDS + more_words
        if size >= 1 << 31:
            raise SetupError(
                f"{rows} requests of {context} tokens, in steps of {step_tokens}, are too much state: "
                "lower `engine.maxRunning`, `engine.maxModelLen` or `engine.stepTokens`"
            )
        self._all, self._taken = torch.empty(size, dtype=torch.int32, device=device), 0
        self._kernels = kernels
        self.rows = Rows(
            tokens=self.words(rows * context, clear=False).view(rows, context),
            pages=self.words(rows * pages).view(rows, pages),
            known=self.words(rows),
            computed=self.words(rows),
            sampling=self.words(rows * sampling.WORDS).view(rows, -1),
            seen=torch.empty(rows, vocab, dtype=torch.int32, device=device),
        )
        # The drafted entries follow once more.
        self.entries = self.words(rows * 3).view(rows, 3)  # row, first token in the step, tokens
        self.last = self.words(rows)  # the token in the step that each row of logits follows
        columns = torch.zeros(2 + groups, -(-step_tokens // 16) * 16, dtype=torch.int32, device=device)
        self.inputs = Inputs(columns[0], columns[1], columns[2:])
        self.host_pages: Ints = np.zeros((rows, pages), np.int32)
        self.slots: Ints = np.zeros(rows, np.int32)  # of each row's adapter, on the host
        self.arrived: dict[int, tuple[Media, ...]] = {}  # by row, until `runner.media` takes them
        self.holds_cached_tokens = False  # in the rows too, though no step computes them
        self._queued: list[tuple[int, Ints]] = []
        self._packets = itertools.cycle([Packet(device) for _ in range(3)])

    def words(self, count: int, clear: bool = True) -> Tensor:
        """Set aside int32s that `write` can reach."""
        piece = self._all.narrow(0, self._taken, count)
        self._taken += -(-count // 4) * 4
        return piece.zero_() if clear else piece

    def write(self, target: Tensor, words: Ints, at: int = 0) -> None:
        """Queue `words` for the flat index `at` of `target`. Writes of one step must not overlap."""
        self._queued.append((int(target.storage_offset()) + at, words))

    def admit(self, admission: Admission) -> None:
        row, computed, wanted, rows = admission.row, admission.computed, admission.sampling, self.rows
        tokens = np.frombuffer(admission.tokens, "<i4")
        key = xxhash.xxh3_64_intdigest(wanted.choice.to_bytes(8, "little"), wanted.seed)
        penalties = (wanted.presence_penalty, wanted.frequency_penalty, wanted.repetition_penalty)
        packed = sampling.pack(key, wanted.temperature, wanted.top_k, wanted.top_p, wanted.min_p, *penalties)
        known = len(tokens) + (not admission.generates)  # a token that is never computed keeps sampling away
        first = 0 if self.holds_cached_tokens else computed
        self.write(rows.tokens, tokens[first:], row * rows.tokens.shape[1] + first)
        self.write(rows.known, np.array([known], np.int32), row)
        self.write(rows.computed, np.array([computed], np.int32), row)
        self.write(rows.sampling, np.frombuffer(packed, "<i4"), row * sampling.WORDS)
        self.arrived[row], self.slots[row] = admission.media, admission.slot
        if penalties != (0, 0, 1):
            self._count_seen(rows.seen[row], tokens, admission.prompt_len)

    def add_pages(self, row: int, group: int, first: int, pages: list[int]) -> None:
        first += group * self.table_words
        table = self.host_pages[row, first : first + len(pages)]
        table[:] = pages
        self.write(self.rows.pages, table, row * self.host_pages.shape[1] + first)

    def flush(self) -> None:
        """Launch the queued writes."""
        runs: list[int] = []
        used = 0
        for to, words in self._queued:
            for skip in range(0, len(words), RUN_WORDS):
                runs += (to + skip, used + skip, min(RUN_WORDS, len(words) - skip))
            used += len(words)
        packet, size = next(self._packets), used + len(runs)
        if packet.read:
            packet.read.synchronize()
        if size > len(packet.words):
            packet.make_room(2 * size)
        np.concatenate([words for _, words in self._queued], out=packet.words[:used])
        packet.words[used:size] = runs
        self._queued.clear()
        self._kernels.write_runs(self._all, packet.tensor, used, len(runs) // 3)
        if packet.read:
            packet.read.record()

    def _count_seen(self, seen: Tensor, tokens: Ints, prompt_len: int) -> None:
        ids = torch.from_numpy(tokens.astype(np.int64))
        if seen.is_cuda:
            ids = ids.pin_memory().to(seen.device, non_blocking=True)
        output = ids[prompt_len:]
        seen.zero_().index_fill_(0, ids[:prompt_len], 1).index_add_(0, output, seen.new_full(output.shape, 2))
