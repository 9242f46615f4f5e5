"""The HTML report: one page with no script, with plots of the frequencies and of the errors."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Self

import jinja2

from rope_export.reports.cases import groups, scientific
from rope_export.reports.escaping import printable
from rope_export.reports.remarks import remarks, rope_line
from rope_export.reports.summary import evidence_rows, last_line
from rope_export.verdict.results import FoundRope, ProfilePoint, Report

# The edges of a chart, in the pixels of page.html.j2.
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


@dataclass(frozen=True)
class _LogAxis:
    """A vertical axis from 10^low to 10^high."""

    low: int
    high: int

    @classmethod
    def spanning(cls, decades: Sequence[float]) -> Self:
        return cls(math.floor(min(decades)), math.floor(max(decades)) + 1)

    def y(self, decade: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (decade - self.low) / (self.high - self.low), 1)

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.y(decade), f"1e{decade}") for decade in range(self.low, self.high + 1)]


def _across(share: float) -> float:
    """Return the pixel at this share of a chart's width."""
    return round(LEFT + (RIGHT - LEFT) * share, 1)


def _polyline(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)


def frequency_chart(rope: FoundRope) -> Chart:
    """Plot the file's frequencies and the model's against the pair. A still pair is on the floor."""
    files = [abs(frequency) for frequency in rope.frequencies or ()]
    models = [abs(frequency) for frequency in rope.model_frequencies or ()]
    axis = _LogAxis.spanning([math.log10(value) for value in files + models if value > SLOWEST_SHOWN] or [0])
    count = max(len(files), len(models))

    def x(pair: int) -> float:
        return _across(pair / max(count - 1, 1))

    def line(frequencies: list[float]) -> str:
        decades = (math.log10(max(frequency, 10**axis.low)) for frequency in frequencies)
        return _polyline((x(pair), axis.y(decade)) for pair, decade in enumerate(decades))

    pairs = range(0, count, max(count // 8, 1))
    return Chart(line(files), line(models), [(x(pair), str(pair)) for pair in pairs], axis.ticks())


def shade(share: float) -> str:
    """Return the colour of a patch: light to dark blue within the budget, and red beyond it."""
    return f"hsl(210 60% {96 - 66 * share:.0f}%)" if share <= 1 else "#c62828"


def _as_shown(value: object) -> object:
    """Make a value printable. A macro's result is markup already, and its values have been through here."""
    return value if hasattr(value, "__html__") else printable(value)


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_as_shown
    )
    environment.filters |= {
        "scientific": scientific,
        "shade": shade,
        "chart": error_chart,
        "frequency_chart": frequency_chart,
        "rope_line": rope_line,
    }
    template = environment.from_string(files(__package__).joinpath("page.html.j2").read_text("utf-8"))
    return template.render(
        report=report,
        groups=list(groups(report)),
        verdict=last_line(report),
        evidence=evidence_rows(report),
        remarks=remarks(report),
    )


def error_chart(points: Sequence[ProfilePoint]) -> Chart:
    """Plot the error and its budget against the position, with both axes logarithmic."""

    def decade(value: float) -> float:
        # NaN fails the comparison, and so is drawn at the top.
        return math.log10(max(value, SMALLEST_SHOWN) if value < LARGEST_SHOWN else LARGEST_SHOWN)

    axis = _LogAxis.spanning([decade(value) for point in points for value in (point.error, point.budget)])
    reach = math.log10(points[-1].position + 2)

    def x(position: float) -> float:
        return _across(math.log10(position + 1) / reach)

    errors = _polyline((x(point.position), axis.y(decade(point.error))) for point in points)
    budgets = _polyline((x(point.position), axis.y(decade(point.budget))) for point in points)
    positions = [0, *(10**power for power in range(1, int(reach) + 1))]
    return Chart(errors, budgets, [(x(position), f"{position:,}") for position in positions], axis.ticks())
