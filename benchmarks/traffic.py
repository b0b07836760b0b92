"""Made-up traffic for the simulator: half an hour each of Poisson arrivals with log-normal lengths."""

from collections.abc import Callable

import numpy as np

from tandem_operator.simulator.scenario import Requests

MINUTES = 30
Curve = Callable[[np.ndarray], np.ndarray]  # of the minute


def line(*points: tuple[float, float]) -> Curve:
    return lambda minute: np.interp(minute, *zip(*points, strict=True))


def flat(value: float) -> Curve:
    return line((0, value))


def bursts(base: float, peak: float, rise: float, last: float, at: tuple[float, ...]) -> Curve:
    """From `base` to `peak` within `rise` minutes, for `last` minutes, at each minute of `at`."""
    shape = ((0, base), (rise, peak), (rise + last, peak), (2 * rise + last, base))
    return line(*((start + offset, value) for start in at for offset, value in shape))


# Requests a second, mean prompt tokens and mean output tokens.
SHAPES: dict[str, tuple[Curve, Curve, Curve]] = {
    "ramp": (line((0, 60), (3, 60), (15, 360), (18, 360), (30, 60)), flat(1000), flat(200)),
    "shifting mix": (
        flat(120),
        line((5, 500), (10, 2500), (17, 2500), (22, 500)),
        line((5, 600), (10, 80), (17, 80), (22, 600)),
    ),
    "bursts": (bursts(150, 225, 0.5, 2, (4, 11, 16, 24)), flat(1000), flat(200)),
    "spikes": (bursts(100, 300, 0.02, 2, (4, 11, 16, 24)), flat(1000), flat(200)),
}


def traffic(name: str, seed: int) -> Requests:
    rate, prompt, output = SHAPES[name]
    rng = np.random.default_rng(seed)
    seconds = np.arange(MINUTES * 60)
    counts = rng.poisson(rate(seconds / 60))
    at = np.sort(np.repeat(seconds, counts) + rng.random(counts.sum()))

    def lengths(mean: Curve, sigma: float) -> np.ndarray:
        return np.ceil(mean(at / 60) * rng.lognormal(-(sigma**2) / 2, sigma, len(at))).astype(int)

    return Requests(at - at[0], lengths(prompt, 0.8), lengths(output, 0.7))
