"""Lays out the HTML report's line charts, in the units of page.html.j2's drawings."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rope_export.verdict.results import FoundRope, ProfilePoint

# The edges of a chart.
LEFT = 66
RIGHT = 420
TOP = 12
BOTTOM = 190
SMALLEST_ERROR = 1e-9
LARGEST_ERROR = 10.0
SLOWEST_SHOWN = 1e-15
# A chart of ratios spans at least this much on either side of 1.
LEAST_DEVIATION = 0.01
# Past this factor, ratios are drawn on a logarithmic axis.
LINEAR_UP_TO = 4
MOST_TICKS = 6
Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Chart:
    """Lines are SVG point lists, and each tick is a coordinate with its label."""

    solid: str
    dashed: str
    x_ticks: Ticks
    y_ticks: Ticks
    x_label: str
    y_label: str


@dataclass(frozen=True)
class _Axis:
    """A vertical axis."""

    y: Callable[[float], float]
    ticks: Ticks


def _up(share: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * share, 1)


def _across(share: float) -> float:
    return round(LEFT + (RIGHT - LEFT) * share, 1)


def _polyline(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)


def _logarithmic(values: Sequence[float]) -> _Axis:
    """Return an axis of whole decades around positive values. Anything smaller is on its floor."""
    low = math.floor(math.log10(min(values)))
    high = math.floor(math.log10(max(values))) + 1

    def y(value: float) -> float:
        return _up((math.log10(max(value, 10**low)) - low) / (high - low))

    decades = range(low, high + 1, math.ceil((high - low) / MOST_TICKS))
    return _Axis(y, [(y(10**decade), f"1e{decade}") for decade in decades])


def _linear(values: Sequence[float]) -> _Axis:
    """Return an axis with ticks at round numbers, which takes in all the values."""
    span = max(values) - min(values)
    magnitude = 10 ** math.floor(math.log10(span / MOST_TICKS))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if span / (factor * magnitude) < MOST_TICKS)
    first = math.floor(min(values) / step)
    last = math.ceil(max(values) / step)

    def y(value: float) -> float:
        return _up((value / step - first) / (last - first))

    return _Axis(y, [(y(index * step), f"{index * step:.6g}") for index in range(first, last + 1)])


def _by_pair(solid: Sequence[float], dashed: Sequence[float], axis: _Axis, y_label: str) -> Chart:
    def x(pair: int) -> float:
        return _across(pair / max(len(solid) - 1, 1))

    lines = (
        _polyline((x(pair), axis.y(value)) for pair, value in enumerate(line)) for line in (solid, dashed)
    )
    pairs = range(0, len(solid), max(len(solid) // 8, 1))
    ticks = [(x(pair), str(pair)) for pair in pairs]
    return Chart(next(lines), next(lines), ticks, axis.ticks, "Pair of channels", y_label)


def frequency_chart(rope: FoundRope) -> Chart:
    """Plot the file's frequencies against the pair. A still pair is on the floor."""
    frequencies = [abs(frequency) for frequency in rope.frequencies or ()]
    axis = _logarithmic([value for value in frequencies if value > SLOWEST_SHOWN] or [1])
    return _by_pair(frequencies, [], axis, "Radians per position")


def frequency_ratios(rope: FoundRope) -> list[float]:
    """Return each of the file's frequencies over the model's, or nothing if they cannot be paired."""
    own = rope.frequencies or []
    models = rope.model_frequencies or []
    if len(own) != len(models):
        return []
    # A pair that is still in both has no ratio, and is right.
    return [
        (abs(frequency) + SLOWEST_SHOWN) / (abs(expected) + SLOWEST_SHOWN) if frequency or expected else 1
        for frequency, expected in zip(own, models, strict=True)
    ]


def ratio_chart(rope: FoundRope) -> Chart:
    ratios = frequency_ratios(rope)
    shown = [*ratios, 1 - LEAST_DEVIATION, 1 + LEAST_DEVIATION]
    is_near = min(shown) > 1 / LINEAR_UP_TO and max(shown) < LINEAR_UP_TO
    axis = _linear(shown) if is_near else _logarithmic(shown)
    return _by_pair(ratios, [1] * len(ratios), axis, "File's frequency ÷ model's")


def error_chart(points: Sequence[ProfilePoint]) -> Chart:
    """Plot the error and its budget against the position, with both axes logarithmic."""

    def shown(value: float) -> float:
        # NaN fails the comparison, and so is drawn at the top.
        return max(value, SMALLEST_ERROR) if value < LARGEST_ERROR else LARGEST_ERROR

    axis = _logarithmic([shown(value) for point in points for value in (point.error, point.budget)])
    reach = math.log10(points[-1].position + 2)

    def x(position: float) -> float:
        return _across(math.log10(position + 1) / reach)

    errors = _polyline((x(point.position), axis.y(shown(point.error))) for point in points)
    budgets = _polyline((x(point.position), axis.y(shown(point.budget))) for point in points)
    positions = [0, *(10**power for power in range(1, int(reach) + 1))]
    ticks = [(x(position), f"{position:,}") for position in positions]
    return Chart(errors, budgets, ticks, axis.ticks, "Position", "Largest error")
