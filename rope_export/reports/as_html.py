"""The HTML report: one page with no script. It leads with the verdict, its causes and its evidence."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2

from rope_export.core.sizes import named_layers
from rope_export.reports import charts, pictures
from rope_export.reports.cases import groups, scientific
from rope_export.reports.escaping import printable
from rope_export.reports.findings import repeats
from rope_export.reports.remarks import remarks, rope_line
from rope_export.reports.summary import FILE_HEADINGS, evidence_rows, file_rows, last_line
from rope_export.verdict.figures import FeatureView
from rope_export.verdict.results import Report

FILTERS = (
    charts.error_chart,
    charts.frequency_chart,
    charts.frequency_ratios,
    charts.ratio_chart,
    named_layers,
    pictures.as_source,
    pictures.grid_map,
    pictures.layer_map,
    pictures.least_similarity,
    pictures.mask_maps,
    pictures.similarity_source,
    rope_line,
    scientific,
)


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_as_shown
    )
    environment.filters |= {function.__name__: function for function in FILTERS}
    template = environment.from_string(files(__package__).joinpath("page.html.j2").read_text("utf-8"))
    errors_first = sorted(report.findings, key=lambda found: found.severity != "error")
    return template.render(
        report=report,
        verdict=last_line(report),
        findings=repeats(errors_first),
        evidence=evidence_rows(report),
        file_headings=FILE_HEADINGS,
        file_rows=file_rows(report),
        pictures=_by_file(report.feature_views),
        remarks=list(remarks(report)),
        groups=list(groups(report)),
        edges=charts,
    )


def _by_file(views: Sequence[FeatureView]) -> list[list[FeatureView]]:
    grouped: dict[str, list[FeatureView]] = {}
    for view in views:
        grouped.setdefault(view.subject, []).append(view)
    return list(grouped.values())


def _as_shown(value: object) -> object:
    """Make a value printable. A macro's result is markup already, and its values have been through here."""
    return value if hasattr(value, "__html__") else printable(value)
