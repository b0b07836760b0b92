"""Drawing each entry's next token, and appending it to its row.

The token is the argmax of score / temperature + Gumbel noise among those that the filters keep. The order is
transformers': penalties, temperature, top-k, top-p, min-p. Tokens that tie with the last one kept are kept.
The kernel sorts nothing, and whatever the logits hold, its token is in the vocabulary.
"""

import math
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import power_of_two
from tandem_kernels.noise import gumbel, gumbel_reference
from tandem_kernels.rows import Rows

WORDS, FILTER_WORDS = 16, 6  # of a row's settings, and of those before the penalties
_LAYOUT = struct.Struct("<IIiffffff28x")
_COLDEST = 1e-6  # a lower temperature is greedy


def pack(
    key: int,
    temperature: float,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    presence: float = 0.0,
    frequency: float = 0.0,
    repetition: float = 1.0,
) -> bytes:
    """One row of `Rows.sampling`. `key` has 64 bits, and picks the noise."""
    temperature = 0.0 if temperature < _COLDEST or top_k == 1 else min(temperature, 1e30)
    return _LAYOUT.pack(
        key & 0xFFFFFFFF, key >> 32, min(top_k, 2**31 - 1), temperature, top_p,
        math.log(min_p) if min_p > 0 else -math.inf, presence, frequency, min(max(repetition, 1e-30), 1e30),
    )  # fmt: skip


def sample_reference(logits: Tensor, rows: Rows, entries: Tensor, out: Tensor) -> None:
    """logits: [entries, vocabulary]; entries: [entries, 3], the row first; out: [entries].

    An entry whose row still has known tokens to compute is left alone.
    """
    for i, row in enumerate(entries[:, 0].tolist()):
        position = int(rows.known[row])
        if rows.computed[row] < position:
            continue
        key0, key1, top_k, temperature, top_p, log_min_p, presence, frequency, repetition = _LAYOUT.unpack(
            rows.sampling[row].cpu().numpy().tobytes()
        )
        scores = logits[i].float()
        if penalised := (presence, frequency, repetition) != (0, 0, 1):
            seen = rows.seen[row]
            scores = torch.where(
                seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores
            )
            scores = scores - frequency * (seen >> 1) - presence * (seen > 1)
        if temperature:
            scores = (scores - scores.max()) / temperature
            if 0 < top_k < len(scores):
                scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -math.inf)
            if top_p < 1:
                ordered = scores.sort(descending=True).values
                kept = int((ordered.double().softmax(0).cumsum(0)[:-1] < top_p).sum()) + 1
                scores = scores.masked_fill(scores < ordered[kept - 1], -math.inf)
            noise = gumbel_reference((key0, key1), position, torch.arange(len(scores), device=scores.device))
            scores = scores.masked_fill(scores < log_min_p, -math.inf) + noise
        token = int(scores.argmax())
        out[i] = rows.tokens[row, position] = token
        rows.known[row] += 1
        if penalised:
            rows.seen[row, token] += 2


def sample(logits: Tensor, rows: Rows, entries: Tensor, out: Tensor) -> None:
    """See `sample_reference`. `out` may be pinned host memory."""
    vocab = logits.shape[1]
    block = min(8192, power_of_two(vocab))
    _sample[(entries.shape[0],)](
        logits, entries, rows.tokens, rows.known, rows.computed, rows.sampling, rows.seen, out,
        rows.tokens.stride(0), vocab, block, WORDS, num_warps=max(1, block // 256),
    )  # fmt: skip


@triton.jit(do_not_specialize=["entries_ptr", "out_ptr", "tokens_stride"])
def _sample(
    logits_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    known_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    sampling_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64)
    row = tl.load(entries_ptr + 3 * entry).to(tl.int64)
    position = tl.load(known_ptr + row)
    if tl.load(computed_ptr + row) >= position:
        settings = sampling_ptr + row * WORDS
        presence, frequency, repetition = _real(settings + 6), _real(settings + 7), _real(settings + 8)
        penalised = (presence != 0) | (frequency != 0) | (repetition != 1)
        source = (
            logits_ptr + entry * VOCAB,
            seen_ptr + row * VOCAB,
            penalised,
            presence,
            frequency,
            repetition,
        )
        token, top = _greedy(source, VOCAB, BLOCK)
        if _real(settings + 3) > 0:
            token = _draw(source, settings, position, top, VOCAB, BLOCK)
        tl.debug_barrier()  # every warp has read `position`
        tl.store(out_ptr + entry, token)
        tl.store(tokens_ptr + row * tokens_stride + position, token)
        tl.store(known_ptr + row, position + 1)
        if penalised:
            tl.atomic_add(seen_ptr + row * VOCAB + token, 2)


@triton.jit
def _real(ptr: tl.tensor) -> tl.tensor:
    return tl.load(ptr).to(tl.float32, bitcast=True)


@triton.jit
def _scores(source: tl.tuple, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The logits of `ids` after penalties, and -inf past the vocabulary."""
    logits_ptr, seen_ptr, penalised, presence, frequency, repetition = source
    scores = tl.load(logits_ptr + ids, ids < VOCAB, other=-float("inf")).to(tl.float32)
    if penalised:
        seen = tl.load(seen_ptr + ids, ids < VOCAB, other=0)
        scores = tl.where(seen > 0, tl.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores = scores - frequency * (seen >> 1) - tl.where(seen > 1, presence, 0.0)
    return scores


@triton.jit
def _first_best(best: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), ids, VOCAB - 1))


@triton.jit
def _greedy(source: tl.tuple, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The best token and its score."""
    best, best_ids = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for block in range(0, VOCAB, BLOCK):
        ids = block + tl.arange(0, BLOCK)
        scores = _scores(source, ids, VOCAB)
        best_ids = tl.where(scores > best, ids, best_ids)
        best = tl.where(scores > best, scores, best)
    return _first_best(best, best_ids, VOCAB), tl.max(best)


@triton.jit
def _kth_score(
    source: tl.tuple, k: tl.tensor, top: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Bisection in which both ends snap to scores that occur, so it ends on one exactly."""
    low, high = tl.full((), -float("inf"), tl.float32), top
    while low < high:
        pivot = low / 2 + high / 2
        pivot = tl.where((pivot >= low) & (pivot < high), pivot, low)
        count = tl.zeros((BLOCK,), tl.int32)
        above, below = (
            tl.full((BLOCK,), float("inf"), tl.float32),
            tl.full((BLOCK,), -float("inf"), tl.float32),
        )
        for block in range(0, VOCAB, BLOCK):
            scores = _scores(source, block + tl.arange(0, BLOCK), VOCAB)
            count += scores > pivot
            above = tl.where(scores > pivot, tl.minimum(above, scores), above)
            below = tl.where(scores <= pivot, tl.maximum(below, scores), below)
        if tl.sum(count) >= k:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _draw(
    source: tl.tuple,
    settings: tl.tensor,
    position: tl.tensor,
    top: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Take the noisy argmax. If top-p drops it, it drops all that score no higher, so try again above it."""
    key0, key1, top_k = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    coldness, top_p, log_min_p = 1 / _real(settings + 3), _real(settings + 4), _real(settings + 5)
    kth = tl.full((), -float("inf"), tl.float32)
    if (top_k > 0) & (top_k < VOCAB):
        kth = _kth_score(source, top_k, top, VOCAB, BLOCK)
    dropped = tl.full((), -float("inf"), tl.float32)
    token, searching = 0, 1
    while searching == 1:
        best, best_ids = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
        for block in range(0, VOCAB, BLOCK):
            ids = block + tl.arange(0, BLOCK)
            scores = _scores(source, ids, VOCAB)
            scaled = (scores - top) * coldness
            noisy = scaled + gumbel(key0, key1, position, ids)
            better = (scores >= kth) & (scores > dropped) & (scaled >= log_min_p) & (noisy > best)
            best_ids, best = tl.where(better, ids, best_ids), tl.where(better, noisy, best)
        token, searching = _first_best(best, best_ids, VOCAB), 0
        if top_p < 1:
            score = tl.max(_scores(source, token + tl.arange(0, 1), VOCAB))
            total, ahead = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
            for block in range(0, VOCAB, BLOCK):
                scores = _scores(source, block + tl.arange(0, BLOCK), VOCAB)
                weight = tl.where(scores >= kth, tl.exp((scores - top) * coldness), 0.0)
                total += weight
                ahead += tl.where(scores > score, weight, 0.0)
            if (tl.sum(ahead) >= top_p * tl.sum(total)) & (score > dropped) & (score < top):
                dropped, searching = score, 1
    return token
