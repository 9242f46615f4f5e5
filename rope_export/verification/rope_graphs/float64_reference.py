"""Float64 and the eager torch module as the reference of a RoPE graph, with what its sweep shows."""

from collections.abc import Sequence

from rope_export.core.dtypes import FP16, Arrays
from rope_export.core.margins import Margin
from rope_export.core.scenarios import Scenario, Step
from rope_export.graphs.module import RopeModule
from rope_export.graphs.plan import Plan
from rope_export.runtimes.fp16_emulation import Fp16Device, TrueFp16
from rope_export.runtimes.session import PackedSession, Session
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.results import GraphResult
from rope_export.verification.rope_graphs.budget import Arithmetic
from rope_export.verification.rope_graphs.comparison import FLOAT64, Comparison, Run, StepComparer
from rope_export.verification.rope_graphs.diagnosis import what_would_match
from rope_export.verification.rope_graphs.expected import coordinates
from rope_export.verification.rope_graphs.profiles import PositionProfile, heatmap
from rope_export.verification.running.reference import Reference, WrongOutputError

EXACT = "float64, in true precision"
DEVICE = "float64, as an fp16 device"
# Where the fp16 device only informs, it is spared the large cases.
SMALL_CASE_ELEMENTS = 2**19
DIAGNOSED_TOKENS = 64


class Float64Reference(Reference):
    name = FLOAT64

    def __init__(
        self,
        plan: Plan,
        content: bytes,
        fp16_provider: bool,
        graph: GraphResult,
        emulates: bool = True,
    ) -> None:
        self._emulates = emulates
        self._plan = plan.heads_first
        self._fp16_provider = fp16_provider
        self._graph = graph
        self._module = RopeModule(self._plan)
        self._content = content
        self._packing = plan.packing
        self._emulations: dict[type[TrueFp16], Session] = {}
        self._profile, self._device_profile = (
            PositionProfile(plan.rope.schedule.threshold) for _ in range(2)
        )
        self._heatmap_side = 0

    def finish(self) -> None:
        self._graph.profile = self._profile.points()
        self._graph.safe_position = self._profile.safe_position()
        self._graph.fp16_safe_position = self._device_profile.safe_position()

    def begin(self, scenario: Scenario) -> Sequence[Step]:
        self._label = scenario.label
        self._hint = ""
        return scenario.steps

    def margins(self, step: Step, feeds: Arrays, outputs: Arrays) -> list[Margin]:
        plan = self._plan
        comparer = StepComparer(self._plan, self._module, step, feeds)
        if problem := comparer.shape_problem(outputs):
            raise WrongOutputError(finding(codes.MISMATCH, f"At {self._label}, {problem}."))
        runs = {FLOAT64: Run(outputs, Arithmetic.of(plan, step.length, self._fp16_provider))}
        if self._emulates and plan.dtype == FP16:
            runs[EXACT] = Run(comparer.emulated(self._emulation(TrueFp16)), Arithmetic.of(plan, step.length))
        small = all(array.size <= SMALL_CASE_ELEMENTS for array in outputs.values())
        informs = step.positions is not None and small
        if self._emulates and (plan.target.runs_in_fp16 or informs):
            runs[DEVICE] = Run(
                comparer.emulated(self._emulation(Fp16Device)),
                Arithmetic.of(plan, step.length, fp16_device=True),
            )
        comparisons = comparer.compare(runs)
        if DEVICE in runs:
            self._device_profile.add(step, comparisons[DEVICE])
            if not plan.target.runs_in_fp16:
                del comparisons[DEVICE]
        self._record(step, [comparisons[name] for name in runs if name in comparisons])
        if not comparisons[FLOAT64].margin.passed and plan.kind == "apply":
            last = slice(-DIAGNOSED_TOKENS, None)
            q = feeds["q"][:, :, last]
            rotated = outputs["q_rot"][:, :, last]
            self._hint = what_would_match(
                plan.rope, coordinates(plan.rope, step)[..., last], step.length, q, rotated
            )
        return [comparison.margin for comparison in comparisons.values()]

    def _record(self, step: Step, comparisons: list[Comparison]) -> None:
        for comparison in comparisons:
            self._profile.add(step, comparison)
        if step.size.grid and min(step.size.grid) > self._heatmap_side:
            self._heatmap_side = min(step.size.grid)
            self._graph.heatmap_size = self._label
            self._graph.heatmap = heatmap(step, comparisons[0])

    def mismatch(self, scenario: Scenario, step: Step, margin: Margin) -> Finding:
        return finding(codes.MISMATCH, f"At {scenario.label}, {margin}.{self._hint}")

    def _emulation(self, kind: type[TrueFp16]) -> Session:
        if kind not in self._emulations:
            session = kind(self._content, reports_overflow=False)
            self._emulations[kind] = PackedSession(session, self._packing) if self._packing else session
        return self._emulations[kind]
