"""One self-contained page: the results, error against position, and error over the grid. It has no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from rope_export.core.results import ProfilePoint, Report
from rope_export.reports.escaping import printable
from rope_export.reports.text import groups, number, remarks, verdict

LEFT, RIGHT, TOP, BOTTOM = 50, 510, 12, 190
SMALLEST_SHOWN, LARGEST_SHOWN = 1e-9, 10.0


@dataclass(frozen=True)
class Chart:
    """Both axes are logarithmic. Lines are SVG point lists; ticks are (pixel, label)."""

    error: str
    budget: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(points: Sequence[ProfilePoint]) -> Chart:
    def decade(value: float) -> float:
        return math.log10(max(value, SMALLEST_SHOWN) if value < LARGEST_SHOWN else LARGEST_SHOWN)

    decades = [decade(value) for point in points for value in (point.error, point.budget)]
    low, high = math.floor(min(decades)), math.floor(max(decades)) + 1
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


def shade(share: float) -> str:
    """Light to dark blue within the budget, red beyond it."""
    return f"hsl(210 60% {96 - 66 * share:.0f}%)" if share <= 1 else "#c62828"


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=printable
    )
    environment.filters |= {"number": number, "shade": shade, "chart": chart}
    template = environment.from_string(files(__package__).joinpath("page.html.j2").read_text("utf-8"))
    return template.render(
        report=report, groups=list(groups(report)), verdict=verdict(report), remarks=remarks(report)
    )
