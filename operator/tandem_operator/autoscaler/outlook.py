"""How high demand may be by the time that a pod asked for now is ready.

The forecast is the recent level, plus a clear trend or the rest of a surge. The margin above it is learned:
it is what earlier forecasts fell short by. Every span of time is a multiple of the pod's start time.
"""

from dataclasses import dataclass

import numpy as np

POINTS_PER_START = 12
REMEMBERED_STARTS = 30
COVERED = 0.98  # the share of earlier forecasts that the margin would have been enough for
LEAST_MARGIN = 1.05
FIRST_MARGIN = 1.6  # the least while there is no history
WARY_STARTS = 10  # in which that falls to LEAST_MARGIN
JUMP = 1.0  # times the usual change from one sample to the next
SURGE = 2.0  # times that, a jump is taken to be only half over
MOST_RISE = 0.5  # of the level, within one start. Queues that fill up look like a far steeper trend
PEAK = 0.9  # the quantile of past demand that counts as its peak
CLEAR_TREND = 1.0  # standard errors that are taken off a trend

Point = tuple[float, float, float]  # a time, the demand then, and the forecast made then


@dataclass(frozen=True)
class Outlook:
    level: float  # the demand now, without its noise
    forecast: float
    margin: float  # replicas on top of that
    history: tuple[Point, ...]


def look_ahead(history: tuple[Point, ...], demand: float, now: float, start: float) -> Outlook:
    points = np.array([*history, (now, demand, 0.0)])
    points = points[(points[:, 0] > now - REMEMBERED_STARTS * start) & (points[:, 0] <= now)]
    ages, demands = now - points[:, 0], points[:, 1]

    level = float(demands[ages < start / 3].mean())
    surge = 0.0
    if len(demands) > POINTS_PER_START:  # a jump that stands out from the noise counts at once
        noise = float(np.abs(np.diff(demands[-4 * POINTS_PER_START :])).mean())
        level = max(level, demand - JUMP * noise)
        before = demands[(ages >= start / 6) & (ages < start / 2)]
        if len(before):
            surge = demand - float(before.mean()) - SURGE * noise
    recent = ages < 2 * start
    rise = _trend(-ages[recent], demands[recent]) * start * 7 / 6  # the level is start / 6 old
    forecast = level + min(max(rise, surge), MOST_RISE * level)
    points[-1, 2] = forecast

    # Each demand against the forecast made one start earlier. Below one worker, ratios mean little.
    judged = ages <= ages[0] - start
    margin = LEAST_MARGIN
    if judged.any():
        made = np.interp(points[judged, 0] - start, points[:, 0], points[:, 2])
        ratios = np.sort(demands[judged] / np.maximum(made, 1.0))
        # A jump that has happened is no reason to expect another on top of it.
        peak = np.sort(demands)[round(PEAK * (len(demands) - 1))]
        margin = float(min(ratios[int(COVERED * (len(ratios) - 1))], peak / max(forecast, 1e-9)))
    # A short history says little about what may come, so the least margin starts higher.
    unknown = max(1 - float(ages[0]) / (WARY_STARTS * start), 0.0)
    margin = max(margin, LEAST_MARGIN + (FIRST_MARGIN - LEAST_MARGIN) * unknown)

    crowded = len(points) > 1 and ages[-2] < 0.9 * start / POINTS_PER_START
    kept = history[len(history) - len(points) + 1 :]
    return Outlook(
        level, forecast, level * (margin - 1), kept if crowded else (*kept, (now, demand, forecast))
    )


def _trend(times: np.ndarray, values: np.ndarray) -> float:
    """The rise per second that noise does not explain, and that both halves of the span show."""
    if len(times) < 8:
        return 0.0
    half = len(times) // 2
    slope, error = _slope(times, values)
    # A single jump is steep in one half only, and does not go on.
    halves = (_slope(times[part], values[part]) for part in (slice(half), slice(half, None)))
    return max(min(slope - CLEAR_TREND * error, *(rise + 2 * doubt for rise, doubt in halves)), 0.0)


def _slope(times: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """Of the line of least squares, with its standard error."""
    times, values = times - times.mean(), values - values.mean()
    spread = max(float(times @ times), 1e-9)
    slope = float(times @ values) / spread
    rest = values - slope * times
    return slope, (float(rest @ rest) / (len(times) - 2) / spread) ** 0.5
