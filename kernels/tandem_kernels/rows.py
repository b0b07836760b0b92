"""The rows of state that requests have on the device: writing into them, and gathering a step's inputs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

RUN_WORDS = 1024


class Rows(NamedTuple):
    """All int32. A row's `computed` passes its `known` only while drafts are being verified."""

    tokens: Tensor  # [rows, max_model_len]
    pages: Tensor  # [rows, groups x most pages]: a page table for each cache group
    known: Tensor  # [rows]
    computed: Tensor  # [rows]
    sampling: Tensor  # [rows, 16]: see `sampling.pack`
    seen: Tensor  # [rows, vocabulary]: 1 if in the prompt, plus 2 for each time in the output


class Inputs(NamedTuple):
    """One value for each token of a step, all int32."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # [groups, tokens]: where its key and value go, page * page_size + offset; -1 for padding
    lifts: Tensor | None = None  # with draft trees: by how much its place in the pages is above its position


def write_runs_reference(target: Tensor, packet: Tensor, table_at: int, runs: int) -> None:
    """Copy runs of at most `RUN_WORDS` words from `packet` into `target`, both flat int32.

    The packet holds (index in target, index in packet, length) for each run, from `table_at` on.
    """
    for to, source, length in packet[table_at : table_at + 3 * runs].view(runs, 3).tolist():
        target[to : to + length] = packet[source : source + length]


def write_runs(target: Tensor, packet: Tensor, table_at: int, runs: int) -> None:
    """The kernel reads `packet` from pinned host memory, so a step never queues behind a copy of pages."""
    _write_runs[(runs,)](target, packet, table_at, RUN_WORDS)


@triton.jit(do_not_specialize=["table_at"])
def _write_runs(
    target_ptr: tl.tensor, packet_ptr: tl.tensor, table_at: tl.tensor, BLOCK: tl.constexpr
) -> None:
    run = packet_ptr + table_at + 3 * tl.program_id(0)
    to, source, length = tl.load(run), tl.load(run + 1), tl.load(run + 2)
    word = tl.arange(0, BLOCK)
    tl.store(target_ptr + to + word, tl.load(packet_ptr + source + word, word < length), word < length)


def gather_inputs_reference(rows: Rows, entries: Tensor, page_size: int, inputs: Inputs, used: int) -> None:
    """Fill `inputs` with each entry's next tokens, pad them from `used` on, and count the tokens as computed.

    entries: [entries, 3]: row, index of its first token in the step, tokens
    """
    for row, first, count in entries.tolist():
        start = int(rows.computed[row])
        positions = torch.arange(start, start + count, device=entries.device)
        span = slice(first, first + count)
        inputs.tokens[span] = rows.tokens[row, positions]
        inputs.positions[span] = positions
        tables = rows.pages[row].view(len(inputs.slots), -1)
        inputs.slots[:, span] = tables[:, positions // page_size] * page_size + positions % page_size
        rows.computed[row] += count
    inputs.tokens[used:], inputs.positions[used:], inputs.slots[:, used:] = 0, 0, -1


def gather_inputs(rows: Rows, entries: Tensor, page_size: int, inputs: Inputs, used: int) -> None:
    """See `gather_inputs_reference`."""
    _gather_inputs[(entries.shape[0] + 1,)](
        rows.tokens, rows.pages, rows.computed, entries, *inputs[:3], used, inputs.tokens.shape[0],
        rows.tokens.stride(0), rows.pages.stride(0), inputs.slots.stride(0), len(inputs.slots),
        page_size, 512,
    )  # fmt: skip


@triton.jit(do_not_specialize=["used", "padded", "tokens_stride", "pages_stride", "slots_stride"])
def _gather_inputs(
    row_tokens_ptr: tl.tensor,
    row_pages_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    used: tl.tensor,
    padded: tl.tensor,
    tokens_stride: tl.tensor,
    pages_stride: tl.tensor,
    slots_stride: tl.tensor,
    GROUPS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.program_id(0) == tl.num_programs(0) - 1:
        for block in range(used, padded, BLOCK):
            pad = block + tl.arange(0, BLOCK)
            tl.store(tokens_ptr + pad, 0, pad < padded)
            tl.store(positions_ptr + pad, 0, pad < padded)
            for group in tl.static_range(GROUPS):
                tl.store(slots_ptr + group * slots_stride + pad, -1, pad < padded)
    else:
        entry = entries_ptr + 3 * tl.program_id(0)
        row, first, count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
        start = tl.load(computed_ptr + row)
        for block in range(0, count, BLOCK):
            i = block + tl.arange(0, BLOCK)
            inside, position = i < count, start + i
            tl.store(
                tokens_ptr + first + i,
                tl.load(row_tokens_ptr + row * tokens_stride + position, inside),
                inside,
            )
            tl.store(positions_ptr + first + i, position, inside)
            for group in tl.static_range(GROUPS):
                table = row_pages_ptr + row * pages_stride + group * (pages_stride // GROUPS)
                slot = tl.load(table + position // PAGE, inside) * PAGE + position % PAGE
                tl.store(slots_ptr + group * slots_stride + first + i, slot, inside)
        tl.debug_barrier()  # every warp has read `start`
        tl.store(computed_ptr + row, start + count)
