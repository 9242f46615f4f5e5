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
    """Compares each step of a sweep, and collects how the error depends on the position."""

    name = FLOAT64

    def __init__(
        self,
        plan: Plan,
        content: bytes,
        fp16_provider: bool,
        graph: GraphResult,
        emulates: bool = True,
    ) -> None:
        """Prepare to compare one graph.

        Args:
            plan: What the graph should be.
            content: The bytes of its ONNX file, for the emulators.
            fp16_provider: Whether the provider that runs it computes in fp16 only.
            graph: The result that gets the profiles and the heatmap.
            emulates: Whether to run the graph in emulated fp16 too.
        """
        self._emulates = emulates
        self._plan = plan.heads_first
        self._fp16_provider = fp16_provider
        self._graph = graph
        self._module = RopeModule(self._plan)
        self._content = content
        self._packing = plan.packing
        self._emulations: dict[type[TrueFp16], Session] = {}
        self._profile = PositionProfile(plan.rope.schedule.threshold)
        self._device_profile = PositionProfile(plan.rope.schedule.threshold)
        self._heatmap_side = 0

    def finish(self) -> None:
        """Write the profile and the safe positions into the graph's result, after the sweep."""
        self._graph.profile = self._profile.points()
        self._graph.safe_position = self._profile.safe_position()
        self._graph.fp16_safe_position = self._device_profile.safe_position()

    def begin(self, scenario: Scenario) -> Sequence[Step]:
        self._label = scenario.label
        self._hint = ""
        return scenario.steps

    def margins(self, step: Step, feeds: Arrays, outputs: Arrays) -> list[Margin]:
        plan = self._plan
        comparer = StepComparer(plan, self._module, step, feeds)
        problem = comparer.shape_problem(outputs)
        if problem:
            raise WrongOutputError(finding(codes.MISMATCH, f"At {self._label}, {problem}."))

        runs = {FLOAT64: Run(outputs, Arithmetic.of(plan, step.length, self._fp16_provider))}
        if self._emulates:
            runs |= self._emulated_runs(comparer, outputs)
        comparisons = comparer.compare(runs)

        if DEVICE in runs:
            self._device_profile.add(step, comparisons[DEVICE])
            # On any other target, the fp16 device only informs.
            if not plan.target.runs_in_fp16:
                del comparisons[DEVICE]
        self._record(step, [comparisons[name] for name in runs if name in comparisons])

        if not comparisons[FLOAT64].margin.passed and plan.kind == "apply":
            self._hint = self._diagnosis(step, feeds, outputs)
        return [comparison.margin for comparison in comparisons.values()]

    def _emulated_runs(self, comparer: StepComparer, outputs: Arrays) -> dict[str, Run]:
        """Run the step in true fp16, and as an fp16 device would, where each is of use."""
        plan = self._plan
        step = comparer.step
        runs = {}
        if plan.dtype == FP16:
            emulated = comparer.emulated(self._emulation(TrueFp16))
            runs[EXACT] = Run(emulated, Arithmetic.of(plan, step.length))

        is_small = all(array.size <= SMALL_CASE_ELEMENTS for array in outputs.values())
        adds_to_profile = step.positions is not None and is_small
        if plan.target.runs_in_fp16 or adds_to_profile:
            emulated = comparer.emulated(self._emulation(Fp16Device))
            runs[DEVICE] = Run(emulated, Arithmetic.of(plan, step.length, fp16_device=True))
        return runs

    def _diagnosis(self, step: Step, feeds: Arrays, outputs: Arrays) -> str:
        """Return a sentence on which other RoPE would match the last tokens of q, or an empty string."""
        rope = self._plan.rope
        last_tokens = slice(-DIAGNOSED_TOKENS, None)
        q = feeds["q"][:, :, last_tokens]
        rotated = outputs["q_rot"][:, :, last_tokens]
        positions = coordinates(rope, step)[..., last_tokens]
        return what_would_match(rope, positions, step.length, q, rotated)

    def _record(self, step: Step, comparisons: list[Comparison]) -> None:
        """Add the step to the profile. The heatmap is that of the grid whose shorter side is longest."""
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
