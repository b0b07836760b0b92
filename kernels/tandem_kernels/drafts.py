"""Drafts in the rows: proposing them from a row's own text, and judging them.

A row's drafts follow its known tokens. `drafted` is [entries, 3]: row, index of its first token in the step,
tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.rows import Inputs, Rows

LONGEST_MATCH = 8


def repeat_reference(rows: Rows, drafted: Tensor, length: int) -> None:
    """Draft what followed the longest earlier match of each row's end; of equal ones, the latest."""
    for row in drafted[:, 0].tolist():
        known = int(rows.known[row])
        tokens = rows.tokens[row, :known]
        matching, score = torch.ones_like(tokens, dtype=torch.bool), torch.zeros_like(tokens)
        for back in range(1, min(LONGEST_MATCH, known) + 1):
            matching[:back] = False
            matching[back:] &= tokens[:-back] == tokens[-back]
            score += matching
        source = known - 1 - int(score.flip(0).argmax())
        # Past the known tokens, it goes on with its own draft.
        rows.tokens[row, known : known + length] = tokens[source:].repeat(length)[:length]


def repeat(rows: Rows, drafted: Tensor, length: int) -> None:
    """See `repeat_reference`. At most 16 tokens."""
    _repeat[(len(drafted),)](
        drafted, rows.tokens, rows.known, rows.tokens.stride(0), length, LONGEST_MATCH, 2048, num_warps=8
    )


@triton.jit(do_not_specialize=["drafted_ptr", "tokens_stride", "length"])
def _repeat(
    drafted_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    known_ptr: tl.tensor,
    tokens_stride: tl.tensor,
    length: tl.tensor,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.load(drafted_ptr + 3 * tl.program_id(0)).to(tl.int64)
    tokens, known = tokens_ptr + row * tokens_stride, tl.load(known_ptr + row)
    best = tl.zeros((BLOCK,), tl.int64)  # the match's length, and below it the position after the match
    for block in range(0, known, BLOCK):
        after = block + tl.arange(0, BLOCK)
        matching, score = after < known, tl.where(after < known, after, 0).to(tl.int64)
        for back in tl.static_range(1, LONGEST + 1):
            matching &= after >= back
            wanted = tl.load(tokens + tl.maximum(known - back, 0))
            matching &= tl.load(tokens + after - back, matching) == wanted
            score += matching.to(tl.int64) << 32
        best = tl.maximum(best, score)
    source, depth = tl.max(best).to(tl.int32), tl.arange(0, 16)
    tl.store(tokens + known + depth, tl.load(tokens + source + depth % (known - source)), depth < length)


def judge_reference(rows: Rows, drafted: Tensor, step_tokens: Tensor, depth: int, out: Tensor) -> None:
    """Between two rounds of sampling: stop each row whose newest token is not its draft number `depth`.

    What such a row computed from that draft on no longer counts, so later rounds leave it alone.
    out: [entries], set to -1, which sampling replaces for the rows that go on.
    """
    for row, first, _ in drafted.tolist():
        newest = int(rows.known[row]) - 1
        if rows.tokens[row, newest] != step_tokens[first + depth]:
            rows.computed[row] = newest
    out[: len(drafted)] = -1


def judge(rows: Rows, drafted: Tensor, step_tokens: Tensor, depth: int, out: Tensor) -> None:
    """See `judge_reference`. `out` may be pinned host memory."""
    _judge[(len(drafted),)](
        drafted, rows.tokens, rows.known, rows.computed, step_tokens, out, rows.tokens.stride(0), depth,
        num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["drafted_ptr", "out_ptr", "tokens_stride", "depth"])
def _judge(
    drafted_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    known_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    step_tokens_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_stride: tl.tensor,
    depth: tl.tensor,
) -> None:
    entry = drafted_ptr + 3 * tl.program_id(0)
    row = tl.load(entry).to(tl.int64)
    newest = tl.load(known_ptr + row) - 1
    if tl.load(tokens_ptr + row * tokens_stride + newest) != tl.load(
        step_tokens_ptr + tl.load(entry + 1) + depth
    ):
        tl.store(computed_ptr + row, newest)
    tl.store(out_ptr + tl.program_id(0), -1)


def judge_leaves_reference(
    rows: Rows, drafted: Tensor, inputs: Inputs, depth: int, leaves: int, moves: Tensor, out: Tensor
) -> None:
    """After the chain's rounds: let each row go on whose newest token is a leaf of that position.

    An entry is its first token, a chain of `depth`, and then `leaves` for each of the chain's positions.
    moves: [entries, 2], set to the leaf's index in the step and the chain token's, or twice to the first's
    out: as for `judge_reference`
    """
    for at, (row, first, _) in enumerate(drafted.tolist()):
        newest = int(rows.known[row]) - 1
        reached = newest - int(inputs.positions[first])
        start = first + 1 + depth + (reached - 1) * leaves
        own = inputs.tokens[start : start + leaves].tolist() if reached <= depth else []
        hit = (token := int(rows.tokens[row, newest])) in own
        moves[at] = torch.tensor([start + own.index(token), first + reached] if hit else [first, first])
        rows.computed[row] = newest + hit
    out[: len(drafted)] = -1


def judge_leaves(
    rows: Rows, drafted: Tensor, inputs: Inputs, depth: int, leaves: int, moves: Tensor, out: Tensor
) -> None:
    """See `judge_leaves_reference`. At most 4 leaves, and `out` may be pinned host memory."""
    _judge_leaves[(len(drafted),)](
        drafted, rows.tokens, rows.known, rows.computed, inputs.tokens, inputs.positions, moves, out,
        rows.tokens.stride(0), depth, leaves, num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["drafted_ptr", "out_ptr", "tokens_stride", "depth", "leaves"])
def _judge_leaves(
    drafted_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    known_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    step_tokens_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    moves_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_stride: tl.tensor,
    depth: tl.tensor,
    leaves: tl.tensor,
) -> None:
    at, leaf = tl.program_id(0), tl.arange(0, 4)
    row, first = tl.load(drafted_ptr + 3 * at).to(tl.int64), tl.load(drafted_ptr + 3 * at + 1)
    newest = tl.load(known_ptr + row) - 1
    reached = newest - tl.load(positions_ptr + first)
    start = first + 1 + depth + (reached - 1) * leaves
    own = tl.load(step_tokens_ptr + start + leaf, leaf < tl.where(reached <= depth, leaves, 0), other=-1)
    drawn = tl.min(tl.where(own == tl.load(tokens_ptr + row * tokens_stride + newest), leaf, 4))
    hit = drawn < 4
    tl.store(moves_ptr + 2 * at, tl.where(hit, start + drawn, first))
    tl.store(moves_ptr + 2 * at + 1, tl.where(hit, first + reached, first))
    tl.store(computed_ptr + row, newest + hit.to(tl.int32))
    tl.store(out_ptr + at, -1)
