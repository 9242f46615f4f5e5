"""One self-contained page: the results, frequencies, and error against position and over the grid. It has no
script.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from rope_export.reports.escaping import printable
from rope_export.reports.text import groups, number, remarks, rope_line, verdict
from rope_export.verdict.results import FoundRope, ProfilePoint, Report

LEFT = 50
RIGHT = 510
TOP = 12
BOTTOM = 190
SMALLEST_SHOWN = 1e-9
LARGEST_SHOWN = 10.0
SLOWEST_SHOWN = 1e-15


@dataclass(frozen=True)
class Chart:
    """Lines are SVG point lists; ticks are (pixel, label)."""

    solid: str
    dashed: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(points: Sequence[ProfilePoint]) -> Chart:
    def decade(value: float) -> float:
        return math.log10(max(value, SMALLEST_SHOWN) if value < LARGEST_SHOWN else LARGEST_SHOWN)

    decades = [decade(value) for point in points for value in (point.error, point.budget)]
    low = math.floor(min(decades))
    high = math.floor(max(decades)) + 1
    reach = math.log10(points[-1].position + 2)

    def x(position: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log10(position + 1) / reach, 1)

    def y(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low), 1)

    return Chart(
        " ".join(f"{x(point.position)},{y(decade(point.error))}" for point in points),
        " ".join(f"{x(point.position)},{y(decade(point.budget))}" for point in points),
        [(x(0), "0"), *((x(10**power), f"{10**power:,}") for power in range(1, int(reach) + 1))],
        [(y(power), f"1e{power}") for power in range(low, high + 1)],
    )


def frequency_chart(rope: FoundRope) -> Chart:
    """Against the pair. A pair that does not turn is drawn on the floor."""
    series = [[abs(each) for each in own or ()] for own in (rope.frequencies, rope.model_frequencies)]
    decades = [math.log10(each) for own in series for each in own if each > SLOWEST_SHOWN] or [0]
    low = math.floor(min(decades))
    high = math.floor(max(decades)) + 1
    count = max(map(len, series))

    def x(pair: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * pair / max(count - 1, 1), 1)

    def y(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low), 1)

    file, model = (
        " ".join(f"{x(pair)},{y(math.log10(max(each, 10**low)))}" for pair, each in enumerate(own))
        for own in series
    )
    pairs = range(0, count, max(count // 8, 1))
    return Chart(
        file,
        model,
        [(x(pair), str(pair)) for pair in pairs],
        [(y(power), f"1e{power}") for power in range(low, high + 1)],
    )


def shade(share: float) -> str:
    """Light to dark blue within the budget, red beyond it."""
    return f"hsl(210 60% {96 - 66 * share:.0f}%)" if share <= 1 else "#c62828"


def _as_shown(value: object) -> object:
    """A macro's result is markup already, and its own values have been through here."""
    return value if hasattr(value, "__html__") else printable(value)


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_as_shown
    )
    environment.filters |= {
        "number": number,
        "shade": shade,
        "chart": chart,
        "frequency_chart": frequency_chart,
        "rope_line": rope_line,
    }
    template = environment.from_string(files(__package__).joinpath("page.html.j2").read_text("utf-8"))
    return template.render(
        report=report, groups=list(groups(report)), verdict=verdict(report), remarks=remarks(report)
    )
