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


def wander(rng: np.random.Generator, low: float, high: float, every: int) -> Curve:
    """To a new level between `low` and `high` in each `every` minutes."""
    minutes = range(0, MINUTES + 1, every)
    return line(*((minute, low * (high / low) ** rng.random()) for minute in minutes))


def random_bursts(rng: np.random.Generator) -> Curve:
    """Three, each somewhere in its third of the time, to 1.3 to 1.8 times the load within 20 to 60 s."""
    extras = [
        bursts(0, rng.uniform(0.3, 0.8), rng.uniform(1 / 3, 1), rng.uniform(1, 3), (rng.uniform(1, 5) + at,))
        for at in (0, 10, 20)
    ]
    return lambda minute: 120 * (1 + sum(extra(minute) for extra in extras))


# The seed draws the shape too, so a new seed is a workload that nothing can have been fitted to.
FAMILIES: dict[str, Callable[[np.random.Generator], tuple[Curve, Curve, Curve]]] = {
    "random ramps": lambda rng: (wander(rng, 60, 240, 6), flat(1000), flat(200)),
    "random mix": lambda rng: (flat(90), wander(rng, 500, 2500, 5), wander(rng, 80, 600, 5)),
    "random bursts": lambda rng: (random_bursts(rng), flat(1000), flat(200)),
}


def traffic(name: str, seed: int) -> Requests:
    rng = np.random.default_rng(seed)
    rate, prompt, output = SHAPES[name] if name in SHAPES else FAMILIES[name](rng)
    seconds = np.arange(MINUTES * 60)
    counts = rng.poisson(rate(seconds / 60))
    at = np.sort(np.repeat(seconds, counts) + rng.random(counts.sum()))

    def lengths(mean: Curve, sigma: float) -> np.ndarray:
        return np.ceil(mean(at / 60) * rng.lognormal(-(sigma**2) / 2, sigma, len(at))).astype(int)

    return Requests(at - at[0], lengths(prompt, 0.8), lengths(output, 0.7))
