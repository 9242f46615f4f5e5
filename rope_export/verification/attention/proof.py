"""Proves one layer of a file against one reference, in every scenario that its boundaries call for."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.scenarios import Scenario
from rope_export.detect.attention.boundaries import Route
from rope_export.verdict import codes
from rope_export.verification.attention.causes import Diagnosis
from rope_export.verification.attention.comparison import Comparison, Mismatch, Style
from rope_export.verification.attention.results import LayerResult, attempt
from rope_export.verification.running.cases import Case
from rope_export.verification.scenarios.layers import Need, Planner

# Large probes show a clip, a cap or a weak mask, and small ones a norm's epsilon.
GAINS = (4.0, 0.25)
MOST_BOUNDARIES = 64
EVERY_POSITION = "every position"


class LayerProof:
    """The first scenario must have been found to run."""

    def __init__(self, comparison: Comparison, planner: Planner, own_cap: float | None) -> None:
        self._comparison = comparison
        self._planner = planner
        self._own_cap = own_cap
        self._result = LayerResult(has_scores=True, has_scale=comparison.reference.is_model)
        self._played: dict[tuple[str, float], bool] = {}
        self._was_right = False
        self._can_skip: bool | None = None

    def run(self, needs: Sequence[Need], table_routes: Collection[Route]) -> LayerResult:
        planner = self._planner
        result = self._result
        usual = planner.usual()
        padded = [each for each in usual if each.steps[0].mask is not None]
        gains = dict.fromkeys(padded[:1], GAINS[:1]) | {usual[0]: GAINS}
        for scenario in usual:
            self._attempt(scenario, is_required=planner.requires(scenario, usual))
            if self._comparison.reference.is_model:
                for gain in gains.get(scenario, ()):
                    self._attempt(
                        replace(scenario, label=f"{scenario.label}, probes times {gain:g}"), Style(gain)
                    )
        if len(needs) > MOST_BOUNDARIES:
            text = f"it has {len(needs)} boundaries, and at most {MOST_BOUNDARIES} are tried"
            result.add_gap(text, codes.UNTESTED_RANGE)
        for need in needs[:MOST_BOUNDARIES]:
            self._meet(need)
        for scenario in planner.longest():
            self._attempt(scenario)
        # The sweep compares every query, so it costs the full square of a prompt.
        with_all_queries = replace(planner, has_few_queries=False)
        everywhere = with_all_queries.every_position(table_routes) if result.has_scores else None
        result.has_all_positions = everywhere is not None and self._sweep(everywhere)
        result.require_all_positions()
        result.steps = self._comparison.steps_compared
        return result

    def _meet(self, need: Need) -> None:
        """Every cheap scenario is run. A costly one is run only where no other reaches the boundary."""
        cheap = [scenario for scenario in need.scenarios if self._planner.is_cheap(scenario)]
        has_run = [self._attempt(scenario) for scenario in cheap]
        costly = (scenario for scenario in need.scenarios if scenario not in cheap)
        if not (need.is_optional or any(has_run)) and not any(map(self._attempt, costly)):
            reason = self._result.cases[-1].reason.rstrip(".")
            self._result.add_gap(f"{need.what} could not be tried: {reason}", codes.UNTESTED_RANGE)

    def _sweep(self, scenarios: Sequence[Scenario]) -> bool:
        cases = self._result.cases
        start = len(cases)
        has_run = all(self._attempt(scenario, Style(every_row=True), once=False) for scenario in scenarios)
        # One case stands for them all.
        worst = max(
            cases[start:],
            key=lambda case: (case.status != "passed", case.margin.share if case.margin else 0),
            default=None,
        )
        cases[start:] = [replace(worst, label=EVERY_POSITION)] if worst else []
        return has_run

    def _attempt(
        self, scenario: Scenario, style: Style | None = None, is_required: bool = False, once: bool = True
    ) -> bool:
        """Tell whether the scenario was run, whatever it showed."""
        if not self._result.has_scores and not self._comparison.reference.is_model:
            # With no model there is no mask to go on with, and the fault that was found stands.
            return True
        style = style or Style()
        key = scenario.label, style.gain
        if once and key in self._played:
            return self._played[key]

        def run(case: Case) -> None:
            self._judge(self._runnable(scenario), style, case)

        self._played[key] = attempt(scenario, run, self._result, is_required)
        return self._played[key]

    def _runnable(self, scenario: Scenario) -> Scenario:
        if any(step.skipped for step in scenario.steps) and not self._takes_made_up_past():
            whole = self._planner.without_skips(scenario)
            if whole is None:
                raise NotRunError("every token before it would have to be run, which takes too long")
            return whole
        if not self._planner.can_run(scenario):
            raise NotRunError("it would need too much time or memory")
        return scenario

    def _takes_made_up_past(self) -> bool:
        """A file that keeps its keys unrotated does not, nor one whose cache has no plain form."""
        if self._can_skip is None:
            scenario = self._planner.short_skip()
            style = Style(only_mask=not self._result.has_scores)
            try:
                self._can_skip = (
                    scenario is None
                    or replace(self._comparison, steps_compared=[]).play(scenario, style) is None
                )
            except (
                RunError,
                NotRunError,
            ):  # Every token is then really run, which meets any true fault again.
                self._can_skip = False
        return self._can_skip

    def _judge(self, scenario: Scenario, style: Style, case: Case) -> None:
        comparison = self._comparison
        result = self._result
        mismatch = comparison.play(scenario, replace(style, only_mask=not result.has_scores))
        if comparison.margin:
            case.add_margin(comparison.margin)
        if mismatch is None:
            self._was_right |= scenario.steps[-1].total > 1
            return
        case.fail(str(mismatch.margin))
        if self._explain(mismatch):
            self._judge(scenario, style, Case(""))

    def _explain(self, mismatch: Mismatch) -> bool:
        """Record the cause. Tell whether the reference now follows the file, so that the run can go on."""
        comparison = self._comparison
        result = self._result
        diagnosis = Diagnosis(comparison, mismatch, self._own_cap, self._was_right)
        if mismatch.without_scores and any(each.is_beside_scores for each in result.differences):
            self._refine_window(diagnosis)
            return False
        cause = diagnosis.cause()
        for difference in cause.differences:
            result.add_difference(replace(difference, is_beside_scores=mismatch.without_scores))
        comparison.settings = {**comparison.settings, **cause.settings}
        if not mismatch.without_scores and not cause.settings:
            result.has_scores = False
        return bool(cause.settings)

    def _refine_window(self, diagnosis: Diagnosis) -> None:
        """A window that is too long looks like none, until a sequence goes past it too."""
        differences = self._result.differences
        for place, difference in enumerate(differences):
            if difference.setting and difference.setting.name == "window" and difference.setting.own is None:
                last = replace(diagnosis.mismatch, token=diagnosis.mismatch.step.size.tokens - 1)
                later = replace(diagnosis, mismatch=last).other_range()
                if later and later.setting and later.setting.own:
                    differences[place] = replace(later, is_beside_scores=True)
