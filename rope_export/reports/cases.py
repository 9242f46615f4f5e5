"""The cases of a report, grouped by the graph that they were run on."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rope_export.verdict.results import CaseResult, GraphResult, Report, Subject


def scientific(value: float | None) -> str:
    """Format an error or a budget, or return "" if there is none."""
    return "" if value is None else f"{value:.1e}"


@dataclass(frozen=True)
class Group:
    """The cases of one graph."""

    subject: Subject
    cases: list[CaseResult]
    graph: GraphResult | None
    status: str

    @property
    def worst(self) -> CaseResult:
        """The case that came closest to its budget, a failed one if there is any."""

        def badness(case: CaseResult) -> tuple[bool, float]:
            return case.status == "failed", case.worst.share if case.worst else -1

        return max(self.cases, key=badness)

    @property
    def tally(self) -> str:
        return f"{sum(case.status == 'passed' for case in self.cases)}/{len(self.cases)}"


def groups(report: Report) -> Iterator[Group]:
    """Yield the cases of each graph, in the order in which they were run."""
    graphs = {graph.subject: graph for graph in report.graphs}
    faulty = {found.subject for found in report.findings if found.severity == "error"}
    for subject, members in itertools.groupby(report.cases, lambda case: case.subject):
        cases = list(members)
        statuses = {case.status for case in cases}
        failed = "failed" in statuses or subject.title in faulty
        status = "failed" if failed else "passed" if "passed" in statuses else "not_run"
        yield Group(subject, cases, graphs.get(subject), status)
