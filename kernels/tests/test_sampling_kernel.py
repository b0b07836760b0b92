import math

import pytest
import torch
import transformers

from tandem_kernels.noise import gumbel_reference
from tandem_kernels.rows import Rows
from tandem_kernels.sampling import pack, sample, sample_reference

SETTINGS = [
    {"temperature": 0},
    {"temperature": 1e-30},
    {"temperature": 1.3},
    {"temperature": 0.8, "top_k": 7},
    {"temperature": 1.0, "top_k": 10**12},
    {"temperature": 1.5, "top_p": 0.4},
    {"temperature": 1.0, "top_p": 1e-9},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.6, "min_p": 0.05},
    {"temperature": 0, "repetition": 1.8},
    {"temperature": 0.7, "presence": 1.5, "frequency": -0.4, "top_p": 0.9},
]


def draw(sampler, logits, settings, seen=None, unfinished=()):
    """One row for each of `logits`, each with its own key and position, in reverse order of the entries."""
    n, vocab = logits.shape
    known = (torch.arange(n, dtype=torch.int32) % 5 + 1).flip(0)
    computed = known.clone()
    computed[[n - 1 - i for i in unfinished]] -= 1
    packed = b"".join(pack(2**63 + 977 * i, **settings[i % len(settings)]) for i in reversed(range(n)))
    words = torch.frombuffer(bytearray(packed), dtype=torch.int32).view(n, -1)
    seen = torch.zeros(n, vocab, dtype=torch.int32) if seen is None else seen.flip(0)
    tokens = torch.full((n, 6), -1, dtype=torch.int32)
    rows = Rows(*(x.to(logits.device) for x in (tokens, tokens, known, computed, words, seen)))
    entries = torch.arange(n, dtype=torch.int32, device=logits.device).flip(0)[:, None].repeat(1, 3)
    out = torch.full((n,), -1, dtype=torch.int32, pin_memory=logits.is_cuda)
    sampler(logits, rows, entries, out)
    state = [x.cpu() for x in rows]  # waits for the device
    return out, state


@pytest.mark.parametrize("vocab", [300, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_kernel_draws_and_records_the_references_tokens(vocab, dtype, device):
    n = len(SETTINGS) * (12 if device.type == "cuda" else 3)
    logits = (torch.randn(n, vocab, device=device) * 3).to(dtype)
    logits[:, ::7] = -math.inf
    seen = torch.randint(0, 6, (n, vocab), dtype=torch.int32) * (torch.rand(n, vocab) < 0.5)

    tokens, state = draw(sample, logits, SETTINGS, seen, unfinished=[2])
    expected, expected_state = draw(sample_reference, logits, SETTINGS, seen, unfinished=[2])

    assert tokens.tolist() == expected.tolist()
    assert all(a.equal(b) for a, b in zip(state, expected_state, strict=True))
    assert tokens[2] == -1
    assert tokens[0] == logits[0].argmax()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_still_give_a_token_of_the_vocabulary(poison, device):
    logits = torch.randn(2 * len(SETTINGS), 300, device=device)
    logits[: len(SETTINGS)] = poison
    logits[:, 5] = poison
    tokens, _ = draw(sample, logits, SETTINGS)
    assert 0 <= tokens.min() <= tokens.max() < 300


@pytest.mark.parametrize("sampler", [sample_reference, pytest.param(sample, marks=pytest.mark.gpu)])
def test_tokens_follow_the_distribution_that_transformers_defines(sampler, device):
    n, logits = 4000, torch.randn(1, 40) * 1.5
    prompt = logits.topk(3).indices
    expected = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(1.4),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.8),
            transformers.MinPLogitsWarper(0.1),
        ]
    )(prompt, logits.clone()).softmax(1)[0]
    seen = torch.zeros(n, 40, dtype=torch.int32).index_fill(1, prompt[0], 1)
    settings = {"temperature": 1.4, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition": 1.3}

    tokens, _ = draw(sampler, logits.repeat(n, 1).to(device), [settings], seen)

    counts, kept = tokens.bincount(minlength=40), expected > 0
    assert (counts > 0).equal(kept)
    chi_square = ((counts - n * expected)[kept] ** 2 / (n * expected[kept])).sum()
    assert chi_square < 3 * kept.sum()


def test_noise_is_gumbel_and_unrelated_between_positions_keys_and_tokens():
    ids = torch.arange(100_000)
    noise = torch.stack(
        [
            gumbel_reference((1, 2), 5, ids),
            gumbel_reference((1, 2), 6, ids),
            gumbel_reference((0, 2), 5, ids),
            gumbel_reference((1, 3), 5, ids),
            gumbel_reference((1, 2), 5, ids + 1),
        ]
    )
    uniform = (-(-noise).exp()).exp().sort().values
    assert (uniform - ids / len(ids)).abs().max() < 0.007
    assert (noise.corrcoef() - torch.eye(5)).abs().max() < 0.015
