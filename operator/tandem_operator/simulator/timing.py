"""How long a step of qwen3-8b takes in bf16 on one H100, fitted to measurements of our engine.

A step's time is that of its matrices, which depends on its tokens, plus that of attention.
"""

import numpy as np

MODEL = "Qwen/Qwen3-8B"
CACHE_TOKENS = 397_000
STEP_TOKENS = 8192
PAGE_TOKENS = 64

KEY_SECONDS = 147_456 / 3.0e12  # a stream reads each of its keys once a step
# A prompt token with each key before it: from 46,000 tokens/s at 512 a prompt, and 41,700 at 4,096.
PAIR_SECONDS = 1.25e-9
POWER_LIMIT = 1.08  # the card slows down under sustained load, which large steps are
# Measured steps less their attention: 1 to 256 streams, one prompt of 512, and sixteen of them.
_MATRICES = {1: 5.25e-3, 16: 6.44e-3, 64: 6.67e-3, 256: 8.25e-3}
_MATRICES |= {512: 11.54e-3 * POWER_LIMIT, 8192: 175.5e-3 * POWER_LIMIT}
TOKEN_SECONDS = _MATRICES[8192] / 8192  # the least that a token can cost


def matrix_seconds(most_tokens: int) -> np.ndarray:
    """By the number of tokens in the step, up to `most_tokens`."""
    tokens = np.arange(most_tokens + 1)
    return np.maximum(np.interp(tokens, list(_MATRICES), list(_MATRICES.values())), tokens * TOKEN_SECONDS)


def prompt_work(prompt: np.ndarray) -> np.ndarray:
    """The least GPU seconds that each prompt takes: its share of full steps."""
    return prompt * TOKEN_SECONDS + prompt * (prompt / 2) * PAIR_SECONDS


def stream_work(prompt: np.ndarray, output: np.ndarray) -> np.ndarray:
    """The same for the tokens after the first."""
    return (output - 1) * (TOKEN_SECONDS + (prompt + output / 2) * KEY_SECONDS)


def idle_latency(prompt: np.ndarray, output: np.ndarray, step_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """TTFT and TPOT of each request, alone on a worker."""
    matrices = matrix_seconds(step_tokens)
    full, rest = np.divmod(prompt, step_tokens)
    ttft = full * matrices[step_tokens] + matrices[rest] * (rest > 0) + prompt * (prompt / 2) * PAIR_SECONDS
    return ttft, (matrices[1] + (prompt + output / 2) * KEY_SECONDS) * (output > 1)
