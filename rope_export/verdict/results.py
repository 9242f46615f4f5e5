"""What a command found. The field names are those of the JSON report."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

from rope_export.core.margins import Margin
from rope_export.verdict.coverage import Coverage, Evidence
from rope_export.verdict.figures import FeatureView, LayerErrors, MaskPair
from rope_export.verdict.findings import Finding

Status = Literal["passed", "failed", "not_run"]


@dataclass(frozen=True, kw_only=True)
class Subject:
    source: str
    label: str
    dtype: str
    provider: str
    target: str
    graph: str
    part: str | None = None
    layer_type: str | None = None

    @property
    def title(self) -> str:
        return f"{self.label}, {self.dtype}"


@dataclass(frozen=True)
class CaseResult:
    subject: Subject
    size: str
    status: Status
    comparisons: tuple[Margin, ...] = ()
    # Why it was not run or failed, or what passed where there are no numbers.
    reason: str = ""

    @property
    def worst(self) -> Margin | None:
        return max(self.comparisons, key=lambda margin: margin.share, default=None)

    @property
    def error(self) -> float | None:
        return self.worst.error if self.worst else None

    @property
    def budget(self) -> float | None:
        return self.worst.budget if self.worst else None


@dataclass(frozen=True)
class ProfilePoint:
    position: int
    error: float
    budget: float


@dataclass
class GraphResult:
    subject: Subject
    sha256: str = ""
    size_bytes: int = 0
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    max_position: int | None = None
    # The largest position tried up to which all held: as asked for, and with every float in fp16.
    safe_position: int | None = None
    fp16_safe_position: int | None = None
    profile: list[ProfilePoint] = field(default_factory=list)
    heatmap_size: str | None = None
    heatmap: list[list[float]] = field(default_factory=list)


# The name of the graph that only copies q and k, which no rotation can beat.
COPY_NAME = "copy of q and k"


@dataclass(frozen=True)
class Timing:
    work: str
    graph: str
    # None where the graph could not be timed, or there is no stock export to compare with.
    median_seconds: float | None
    speedup: float | None
    remark: str = ""
    # Of a whole model: its weights, and the most that a run holds at once.
    peak_bytes: int | None = None


@dataclass(frozen=True)
class FoundRope:
    """A RoPE that was found in a file."""

    outputs: list[str]
    pairing: str
    head_dim: int
    rotated_channels: int
    prefix_tokens: bool
    # These four are None if no positions lead to fixed frequencies.
    axes: list[int] | None = None
    frequencies: list[float] | None = None
    amplitude: float | None = None
    theta: float | None = None
    # The attention layers that it serves, counted from 0.
    layers: list[int] = field(default_factory=list)
    tables_are_inputs: bool = False
    # Where its tables end, the length after which its frequencies change, and where its positions go astray.
    max_position: int | None = None
    threshold: int | None = None
    irregular_from: int | None = None
    # From the comparison with a model.
    model_frequencies: list[float] | None = None
    profile: list[ProfilePoint] = field(default_factory=list)
    # Which file, in a report on several.
    subject: str = ""

    @property
    def is_for_images(self) -> bool:
        return self.prefix_tokens or max(self.axes or [0]) == 1


@dataclass(frozen=True)
class CheckedFile:
    path: str
    target: str
    # Of the .onnx file itself.
    sha256: str
    passed: bool
    checked: list[Evidence]
    # Why this file got no verdict, among several that were checked.
    refused: str | None = None
    # Which part of a model it is, such as "decoder", and the type of its weights or outputs.
    part: str = ""
    dtype: str = ""
    # False for a part that rightly has no RoPE.
    has_rope: bool = True
    # In decibels, the lowest of a quantized file's outputs.
    signal_to_noise: float | None = None

    @property
    def possible_evidence(self) -> list[Evidence]:
        return [kind for kind in get_args(Evidence) if self.has_rope or kind not in ("rope", "attention")]


@dataclass(frozen=True)
class FileSignature:
    """The role that each input and output of a file was taken to have."""

    subject: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    # How the cache was carried from step to step, if the file has one.
    cache: str | None = None


@dataclass(frozen=True)
class ToolRun:
    """What a vendor's tool did with one graph."""

    provider: str
    tool: str
    status: Literal["ran", "compiled", "failed", "not_run"]
    chip: str = ""
    subject: str = ""
    # Why it was not run, or where the numbers of one that only compiles came from.
    remark: str = ""
    left_on_cpu: tuple[str, ...] = ()


class VerificationError(Exception):
    """Raised by `Report.raise_for_failure`."""


@dataclass(frozen=True)
class NotChecked:
    """Something that the verdict does not cover: a kind of evidence, or a run on a vendor's tool."""

    what: str
    reason: str


@dataclass
class Details:
    """What a report shows beside its verdict. Nothing here decides that."""

    cases: list[CaseResult] = field(default_factory=list)
    graphs: list[GraphResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    ropes: list[FoundRope] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    left_alone: list[str] = field(default_factory=list)
    signatures: list[FileSignature] = field(default_factory=list)
    # In decibels, for each output of a quantized file.
    signal_to_noise: dict[str, float] = field(default_factory=dict)
    tools: list[ToolRun] = field(default_factory=list)
    # Only the HTML report has these.
    feature_views: list[FeatureView] = field(default_factory=list)
    layer_errors: list[LayerErrors] = field(default_factory=list)
    masks: list[MaskPair] = field(default_factory=list)

    def extend_details(self, other: "Details") -> None:
        self.cases += other.cases
        self.graphs += other.graphs
        self.notes += [note for note in other.notes if note not in self.notes]
        self.timings += other.timings
        self.ropes += other.ropes
        self.changed += other.changed
        self.left_alone += other.left_alone
        self.signatures += other.signatures
        self.signal_to_noise |= other.signal_to_noise
        self.tools += other.tools
        self.feature_views += other.feature_views
        self.layer_errors += other.layer_errors
        self.masks += other.masks


@dataclass
class Report(Details):
    """The result of a command. It is true only if the run passed.

    docs/formats.md describes the fields, which are those of the JSON report.
    """

    passed: bool = False
    # The kinds of evidence that were obtained in full, whether they speak for the graph or against it.
    checked: list[Evidence] = field(default_factory=list)
    # Those of them in which an error was found.
    failed: list[Evidence] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    files: list[CheckedFile] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    # Why the run gave no verdict. Only in a report that takes the place of an older one.
    refused: str | None = None

    def __bool__(self) -> bool:
        """Tell whether the run passed, so that `assert verify(...)` cannot pass by accident."""
        return self.passed

    def raise_for_failure(self) -> None:
        """Raise VerificationError, with every finding, unless the run passed."""
        if not self.passed:
            raise VerificationError("\n".join(f"{f.subject}: {f.code}: {f.message}" for f in self.findings))

    def add_file(self, subject: Subject, sha256: str, part: str, has_rope: bool) -> None:
        """List the one file that this report is on."""
        file = CheckedFile(subject.label, subject.target, sha256, self.passed, self.checked)
        ratio = min(self.signal_to_noise.values(), default=None)
        self.files.append(
            replace(file, part=part, dtype=subject.dtype, has_rope=has_rope, signal_to_noise=ratio)
        )

    def after_running(self, *commands: str) -> Self:
        """Drop from the remedies any advice to run these commands, whose work has just been done."""
        advice = re.compile(rf"(^|(?<=\. ))[^.]*`rope-export ({'|'.join(commands)})\b[^.]*(\. ?|$)")
        self.findings = [
            replace(found, remedy=advice.sub("", found.remedy).strip() or "That could not be mended here.")
            for found in self.findings
        ]
        self.left_alone = [advice.sub("", line).rstrip(". ") for line in self.left_alone]
        return self


def combined(reports: Sequence[Report]) -> Report:
    """Join the reports on several graphs. The result passes, and has a kind of evidence, only if all do."""
    whole = Report(passed=bool(reports) and all(each.passed for each in reports))
    for report in reports:
        whole.extend_details(report)
        whole.not_checked += [
            not_checked for not_checked in report.not_checked if not_checked not in whole.not_checked
        ]
        whole.coverage += report.coverage
        whole.findings += report.findings
        whole.files += report.files
        whole.ignored += [code for code in report.ignored if code not in whole.ignored]
    # A tool that is missing is missing for every graph.
    whole.tools = list(dict.fromkeys(whole.tools))
    for kind in get_args(Evidence):
        concerned = [report for report in reports if _can_have(report, kind)]
        if concerned and all(kind in report.checked for report in concerned):
            whole.checked.append(kind)
    whole.failed = [kind for kind in whole.checked if any(kind in each.failed for each in reports)]
    return whole


def _can_have(report: Report, kind: Evidence) -> bool:
    """Tell whether a kind of evidence applies to any file of the report."""
    return not report.files or any(kind in file.possible_evidence for file in report.files)


def relabelled(report: Report, name: str, label: str, target: str) -> Report:
    """Return a copy of the report on the file `name`, in which each detail says what it is about."""

    def titled(title: str) -> str:
        # A title starts with the file's name. A tool that was not run has none.
        return label + title.removeprefix(name) if title else title

    cases = []
    for case in report.cases:
        subject = replace(case.subject, label=titled(case.subject.label), target=target)
        cases.append(replace(case, subject=subject))
    return replace(
        report,
        cases=cases,
        findings=[replace(found, subject=titled(found.subject)) for found in report.findings],
        coverage=[replace(coverage, subject=titled(coverage.subject)) for coverage in report.coverage],
        signatures=[replace(signature, subject=titled(signature.subject)) for signature in report.signatures],
        tools=[replace(tool_run, subject=titled(tool_run.subject)) for tool_run in report.tools],
        feature_views=[replace(view, subject=titled(view.subject)) for view in report.feature_views],
        layer_errors=[replace(errors, subject=titled(errors.subject)) for errors in report.layer_errors],
        masks=[replace(pair, subject=titled(pair.subject)) for pair in report.masks],
        ropes=[replace(rope, subject=label) for rope in report.ropes],
        changed=[f"{label}: {change}" for change in report.changed],
        left_alone=[f"{label}: {reason}" for reason in report.left_alone],
        notes=[f"{label}: {note}" for note in report.notes],
        signal_to_noise={f"{label}: {output}": ratio for output, ratio in report.signal_to_noise.items()},
    )
