"""What running one layer, or a graph of the RoPE alone, has shown."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.scenarios import Scenario, Step
from rope_export.detect.attention.cuts import Slot
from rope_export.runtimes.weightless.evaluator import UnknownError
from rope_export.runtimes.weightless.shapes import ShapeError
from rope_export.system.stages import progress
from rope_export.verdict import codes
from rope_export.verdict.figures import MaskPair
from rope_export.verification.differences import Difference
from rope_export.verification.running.cases import Case


@dataclass(eq=False)
class LayerResult:
    differences: list[Difference] = field(default_factory=list)
    # Why the proof is not complete, as a text that follows "layer 0: ".
    gaps: list[Difference] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # Whether the scores were compared in every scenario. A fault of unknown cause ends their comparison.
    has_scores: bool = False
    # Whether their scale was compared too, as it is with a model.
    has_scale: bool = False
    # Whether every row of every table was compared, by the sweep or by running.
    has_all_positions: bool = False
    # Whether the caller gives the tables, in a form in which they cannot be made here.
    takes_tables: bool = False
    # The uses of constants that got stand-ins, so that the result holds for any values of theirs.
    stand_ins: set[Slot] = field(default_factory=set)
    # The lengths that the file's own constants mark.
    boundaries: list[int] = field(default_factory=list)
    # For the report: the largest share of the budget in each octave of positions, and a mask that differs.
    shares: dict[int, float] = field(default_factory=dict)
    masks: MaskPair | None = None

    @classmethod
    def unknown(cls, reason: str) -> "LayerResult":
        """Return the result of a layer that could not be run."""
        return cls(gaps=[Difference(codes.ATTENTION_UNREADABLE, reason)])

    @property
    def is_clean(self) -> bool:
        return self.has_scores and not self.differences and not self.gaps

    def add_difference(self, difference: Difference) -> None:
        """Keep the first difference of earlier code, and every one that names a setting."""
        if difference.setting or all(earlier.code != difference.code for earlier in self.differences):
            self.differences.append(difference)

    def add_gap(self, text: str, code: codes.Code = codes.ATTENTION_UNREADABLE) -> None:
        self.gaps.append(Difference(code, text))

    def require_all_positions(self) -> None:
        """Leave a gap if a table was neither swept nor run at every position, since any row may be wrong."""
        if self.is_clean and not self.has_all_positions:
            self.add_gap("it reads a table that could not be compared at every position")


def _may_refuse(scenario: Scenario, error: RunError) -> bool:
    """Tell whether a right file may fail in this scenario."""
    # A model may not take every grid.
    if scenario.steps[0].size.grid and isinstance(error, ShapeError):
        return True
    # A file that cuts its tables takes no far positions.
    return any(step.positions is not None and step.length > step.total for step in scenario.steps)


def attempt(scenario: Scenario, run: Callable[[Case], None], result: LayerResult, is_required: bool) -> bool:
    """Call `run` on a new case of `result`, and return whether the scenario was run, whatever it showed.

    A failure of the file becomes a difference. A required scenario that cannot be tried leaves a gap.
    """
    case = Case(scenario.label)
    with progress("case", len(result.cases) + 1), case.recording_errors(partial(_may_refuse, scenario)):
        run(case)
    result.cases.append(case)
    cause = str(case.error).rstrip(".")
    if case.error and case.status == "failed":
        result.add_difference(Difference(codes.RUN_FAILED, f"it does not run at {scenario.label}. {cause}"))
    elif is_required and isinstance(case.error, NotRunError | UnknownError):
        result.add_gap(f"it could not be tried at {scenario.label}: {cause}")
    return case.was_run
