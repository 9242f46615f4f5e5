"""Verify the bytes of one graph against its plan: the rules first, then the sweep."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version

import numpy as np
import onnx
import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.dtypes import FP32, Arrays, Interface
from rope_export.core.errors import CrashError, FallbackError, RunError
from rope_export.core.findings import Finding, finding, run_finding
from rope_export.core.margins import Margin
from rope_export.core.results import CaseResult, GraphResult, Report
from rope_export.core.sizes import Size
from rope_export.graphs.module import RopeModule
from rope_export.graphs.plan import Plan
from rope_export.rules.everything import rule_findings
from rope_export.rules.interface import interface_findings, opset_findings
from rope_export.runtimes.emulation import ExactSession, Fp16DeviceSession
from rope_export.runtimes.providers import Provider
from rope_export.runtimes.session import Session
from rope_export.verification.budget import Arithmetic
from rope_export.verification.cases import Case, feeds_for, sweep
from rope_export.verification.comparison import FLOAT64, CaseComparer, Comparison, Run
from rope_export.verification.diagnosis import what_would_match
from rope_export.verification.profiles import PositionProfile, heatmap
from rope_export.verification.reference import coordinates
from rope_export.verification.upstream import UPSTREAM, Trial, trials

EXACT, DEVICE = "float64, in true precision", "float64, as an fp16 device"
# Where the fp16 device only informs, it is spared the large cases.
SMALL_CASE_ELEMENTS = 2**19
DIAGNOSED_TOKENS = 64


def _plan_findings(plan: Plan, content: bytes, model: ir.Model) -> list[Finding]:
    return [
        *rule_findings(content, model, plan.target),
        *interface_findings(model, plan.inputs, plan.outputs),
        *opset_findings(model, plan.target.opset),
    ]


def verify_graph(plan: Plan, content: bytes, provider: Provider, sizes: Sequence[Size] = ()) -> Report:
    subject, proto = plan.subject(provider.name), onnx.load_from_string(content)
    graph = GraphResult(subject, hashlib.sha256(content).hexdigest(), len(content))
    graph.inputs, graph.outputs = describe(plan.inputs), describe(plan.outputs)
    graph.max_position = plan.max_position if plan.has_range else None
    report = Report(graphs=[graph], notes=[f"{plan.variant.label}: {note}" for note in plan.variant.notes])
    if plan.variant.upstream:
        report.notes.append(f"Models' RoPEs were also compared with transformers {version('transformers')}.")
    for found in _plan_findings(plan, content, ir.from_proto(proto)):
        report.add_finding(subject, found)
    groups = [list(draws) for _, draws in itertools.groupby(sweep(plan, sizes), lambda case: case.label)]
    try:
        with provider.open(content) as session:
            _Sweep(plan, proto, provider, session, report).run(groups)
    except RunError as error:
        label = groups[len(report.cases)][0].label
        report.add_finding(subject, run_finding(error, f"At {label}" if report.cases else "At the start"))
        report.cases += [
            CaseResult(subject, draws[0].label, "not_run", reason="the runtime could not go on")
            for draws in groups[len(report.cases) :]
        ]
    report.require_comparison(subject, UPSTREAM if plan.variant.upstream else FLOAT64)
    return report


def describe(interface: Interface) -> dict[str, str]:
    return {name: f"{dtype}[{', '.join(map(str, dims))}]" for name, (dtype, dims) in interface.items()}


class _Sweep:
    def __init__(
        self, plan: Plan, proto: onnx.ModelProto, provider: Provider, session: Session, report: Report
    ) -> None:
        self.plan, self.provider, self.session, self.report = plan, provider, session, report
        self.graph = report.graphs[0]
        self.module = RopeModule(plan)
        self.exact, self.device = ExactSession(proto), Fp16DeviceSession(proto)
        self.profile, self.device_profile = (PositionProfile(plan.rope.schedule.threshold) for _ in range(2))
        self.problems: dict[str, Finding] = {}
        self.heatmap_side = 0

    def run(self, groups: Iterable[list[Case]]) -> None:
        for draws in groups:
            result = self._refusal(draws[0]) if draws[0].invalid else self._result(draws)
            self.report.cases.append(result)
        self.graph.profile = self.profile.points()
        self.graph.safe_position = self.profile.safe_position()
        self.graph.fp16_safe_position = self.device_profile.safe_position()

    def _failed(self, case: Case, found: Finding, comparisons: tuple[Margin, ...] = ()) -> CaseResult:
        """One finding of each kind tells the story; every failed case is still listed."""
        if self.problems.setdefault(found.code, found) is found:
            self.report.add_finding(self.graph.subject, found)
        return CaseResult(self.graph.subject, case.label, "failed", comparisons, found.message)

    def _refusal(self, case: Case) -> CaseResult:
        try:
            outputs = self.session.run(feeds_for(self.plan, case))
        except (CrashError, FallbackError):
            raise
        except RunError:
            return CaseResult(self.graph.subject, case.label, "passed", reason="refused with an error")
        if all(np.isnan(output.astype(np.float32)).any() for output in outputs.values()):
            return CaseResult(self.graph.subject, case.label, "passed", reason="refused with NaN")
        return self._failed(case, finding(codes.UNGUARDED, f"At {case.label}, the graph returned numbers."))

    def _result(self, draws: list[Case]) -> CaseResult:
        margins: dict[str, Margin] = {}
        hint = ""
        for case in draws:
            comparer = CaseComparer(self.plan, self.module, case, feeds_for(self.plan, case))
            try:
                outputs = self.session.run(comparer.feeds)
                if problem := comparer.shape_problem(outputs):
                    return self._failed(case, finding(codes.MISMATCH, f"At {case.label}, {problem}."))
                found = self._margins(comparer, outputs)
                if not hint and not found[0].passed:
                    hint = self._hint(comparer, outputs)
                # Further draws read other table rows, and tell nothing new about the layout.
                for margin, trial in self._upstream_margins(case, comparer.feeds) if case is draws[0] else ():
                    found.append(margin)
                    hint = hint or ("" if margin.passed else trial.hint())
            except (CrashError, FallbackError):
                raise
            except RunError as error:
                return self._failed(case, run_finding(error, f"At {case.label}"))
            for new in found:
                margins[new.against] = margins.get(new.against, new).worse(new)
        result = CaseResult(self.graph.subject, case.label, "passed", tuple(margins.values()))
        worst = result.worst
        assert worst is not None
        if worst.passed:
            return result
        message = f"At {case.label}, {worst}.{hint}"
        return self._failed(case, finding(codes.MISMATCH, message), result.comparisons)

    def _margins(self, comparer: CaseComparer, outputs: Arrays) -> list[Margin]:
        plan, case = self.plan, comparer.case
        runs = {FLOAT64: Run(outputs, Arithmetic.of(plan, case.length, self.provider.fp16_only))}
        if plan.dtype != FP32:
            runs[EXACT] = Run(comparer.emulated(self.exact), Arithmetic.of(plan, case.length))
        small = all(array.size <= SMALL_CASE_ELEMENTS for array in outputs.values())
        if plan.target.fp16_only or (small and case.positions is not None and plan.target.has("Gather")):
            runs[DEVICE] = Run(
                comparer.emulated(self.device), Arithmetic.of(plan, case.length, fp16_device=True)
            )
        comparisons = comparer.compare(runs)
        if DEVICE in runs:
            self.device_profile.add(case, comparisons[DEVICE])
            if not plan.target.fp16_only:
                del comparisons[DEVICE]
        self._record(case, [comparisons[name] for name in runs if name in comparisons])
        return [comparison.margin for comparison in comparisons.values()]

    def _upstream_margins(self, case: Case, feeds: Arrays) -> Iterator[tuple[Margin, Trial]]:
        upstream = self.plan.variant.upstream
        arithmetic = Arithmetic.of(self.plan, case.length, self.provider.fp16_only)
        for trial in trials(self.plan, case, upstream) if upstream else ():
            changed = trial.feeds(feeds)
            yield trial.margin(changed, self.session.run(changed), arithmetic), trial

    def _record(self, case: Case, comparisons: list[Comparison]) -> None:
        for comparison in comparisons:
            self.profile.add(case, comparison)
        if case.size.grid and min(case.size.grid) > self.heatmap_side:
            self.heatmap_side = min(case.size.grid)
            self.graph.heatmap_size, self.graph.heatmap = case.label, heatmap(case, comparisons[0])

    def _hint(self, comparer: CaseComparer, outputs: Arrays) -> str:
        if self.plan.kind != "apply":
            return ""
        rope, case, last = self.plan.rope, comparer.case, slice(-DIAGNOSED_TOKENS, None)
        q, rotated = comparer.feeds["q"][:, :, last], outputs["q_rot"][:, :, last]
        return what_would_match(rope, coordinates(rope, case)[..., last], case.length, q, rotated)
