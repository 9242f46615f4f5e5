"""Proves one layer of a file against one reference, in every scenario that its boundaries call for."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.scenarios import Scenario
from rope_export.detect.attention.boundaries import Route
from rope_export.verdict import codes
from rope_export.verification.attention.causes import Diagnosis
from rope_export.verification.attention.comparison import Comparison, Mismatch, ProbeStyle
from rope_export.verification.attention.results import LayerResult, attempt
from rope_export.verification.attention.seen_keys import mask_pair
from rope_export.verification.running.cases import Case
from rope_export.verification.scenarios.layers import Need, Planner

# Large probes show a clip, a cap or a weak mask, and small ones a norm's epsilon.
LARGE_GAIN = 4.0
SMALL_GAIN = 0.25
MOST_BOUNDARIES = 64
EVERY_POSITION = "every position"


class LayerProof:
    """Runs the scenarios of one comparison. The first scenario must have been found to run."""

    def __init__(self, comparison: Comparison, planner: Planner, file_cap: float | None) -> None:
        self._comparison = comparison
        self._planner = planner
        self._file_cap = file_cap
        self._result = LayerResult(has_scale=comparison.reference.is_model)
        # After a fault of unknown cause in the scores, the later scenarios compare only the mask.
        self._only_mask = False
        # Whether each scenario that was attempted could be run, by its label and gain.
        self._was_run: dict[tuple[str, float], bool] = {}
        self._was_right = False
        self._can_skip: bool | None = None

    def run(self, needs: Sequence[Need], table_routes: Collection[Route]) -> LayerResult:
        """Run every scenario, and return what they showed.

        Args:
            needs: What must be run around the boundaries.
            table_routes: How to reach the rows of the tables that the sweep has not judged.
        """
        result = self._result
        self._run_usual()

        if len(needs) > MOST_BOUNDARIES:
            text = f"it has {len(needs)} boundaries, and at most {MOST_BOUNDARIES} are tried"
            result.add_gap(text, codes.UNTESTED_RANGE)
        for need in needs[:MOST_BOUNDARIES]:
            self._meet(need)

        for scenario in self._planner.longest():
            self._attempt(scenario)

        if not self._only_mask:
            result.has_all_positions = self._run_every_position(table_routes)

        result.has_scores = not self._only_mask
        result.require_all_positions()
        result.steps = self._comparison.steps_compared
        result.shares = self._comparison.shares
        return result

    def _run_usual(self) -> None:
        """Run the usual scenarios. With a model, repeat the first and the first padded one at other gains."""
        usual = self._planner.usual()
        padded = [scenario for scenario in usual if scenario.steps[0].mask is not None]
        gains: dict[Scenario, tuple[float, ...]] = {}
        if padded:
            gains[padded[0]] = (LARGE_GAIN,)
        gains[usual[0]] = (LARGE_GAIN, SMALL_GAIN)

        for scenario in usual:
            self._attempt(scenario, is_required=self._planner.requires(scenario, usual))
            if self._comparison.reference.is_model:
                for gain in gains.get(scenario, ()):
                    label = f"{scenario.label}, q, k and v times {gain:g}"
                    self._attempt(replace(scenario, label=label), ProbeStyle(gain))

    def _meet(self, need: Need) -> None:
        """Run every cheap scenario of a need, and a costly one only if no other reaches the boundary."""
        cheap = [scenario for scenario in need.scenarios if self._planner.is_cheap(scenario)]
        has_run = [self._attempt(scenario) for scenario in cheap]
        if need.is_optional or any(has_run):
            return
        for scenario in need.scenarios:
            if scenario not in cheap and self._attempt(scenario):
                return
        labels = {scenario.label for scenario in need.scenarios}
        reason = next(case.reason for case in reversed(self._result.cases) if case.label in labels).rstrip(
            "."
        )
        self._result.add_gap(f"{need.what} could not be tried: {reason}", codes.UNTESTED_RANGE)

    def _run_every_position(self, table_routes: Collection[Route]) -> bool:
        """Run the scenarios that read every row of the tables, and tell whether they all ran."""
        # Every query is compared here, so a prompt costs its full square.
        scenarios = replace(self._planner, has_few_queries=False).every_position(table_routes)
        if scenarios is None:
            return False

        cases = self._result.cases
        start = len(cases)
        has_run = all(
            self._attempt(scenario, ProbeStyle(all_queries=True), once=False) for scenario in scenarios
        )
        if len(cases) > start:
            # The worst case stands for them all.
            worst = max(cases[start:], key=_badness)
            cases[start:] = [replace(worst, label=EVERY_POSITION)]
        return has_run

    def _attempt(
        self,
        scenario: Scenario,
        style: ProbeStyle | None = None,
        is_required: bool = False,
        once: bool = True,
    ) -> bool:
        """Try a scenario, and tell whether it was run, whatever it showed.

        With `once`, it is not run again if one with the same label and gain was tried before.
        """
        if self._only_mask and not self._comparison.reference.is_model:
            # With no model there is no mask to go on with, and the fault that was found stands.
            return True
        style = style or ProbeStyle()
        key = scenario.label, style.gain
        if once and key in self._was_run:
            return self._was_run[key]

        def run(case: Case) -> None:
            self._judge(self._runnable(scenario), style, case)

        self._was_run[key] = attempt(scenario, run, self._result, is_required)
        return self._was_run[key]

    def _runnable(self, scenario: Scenario) -> Scenario:
        """Return the scenario in a form that the file takes, or raise NotRunError if it costs too much."""
        if any(step.skipped for step in scenario.steps) and not self._takes_made_up_past():
            whole = self._planner.without_skips(scenario)
            if whole is None:
                raise NotRunError("every token before it would have to be run, which takes too long")
            return whole
        if not self._planner.can_run(scenario):
            raise NotRunError("it would need too much time or memory")
        return scenario

    def _takes_made_up_past(self) -> bool:
        if self._can_skip is None:
            self._can_skip = self._try_made_up_past()
        return self._can_skip

    def _try_made_up_past(self) -> bool:
        """Tell whether the layer is right after a short past that was made up.

        A file that keeps its keys unrotated is not, nor one whose cache has no plain form.
        """
        scenario = self._planner.short_skip()
        if scenario is None:
            return True
        trial = self._comparison.trial()
        try:
            return trial.play(scenario, ProbeStyle(only_mask=self._only_mask)) is None
        except (RunError, NotRunError):  # Every token is then really run, which meets any true fault again.
            return False

    def _judge(self, scenario: Scenario, style: ProbeStyle, case: Case) -> None:
        """Play a scenario and record it in `case`. Play it again if the reference took over a setting."""
        comparison = self._comparison
        mismatch = comparison.play(scenario, replace(style, only_mask=self._only_mask))
        if comparison.margin:
            case.add_margin(comparison.margin)
        if mismatch is None:
            # A lone token shows nothing of the scores.
            if scenario.steps[-1].total > 1:
                self._was_right = True
            return
        case.fail(str(mismatch.margin))
        if self._explain(mismatch):
            self._judge(scenario, style, Case(""))

    def _explain(self, mismatch: Mismatch) -> bool:
        """Record the cause. Tell whether the reference now follows the file, so that the run can go on."""
        comparison = self._comparison
        result = self._result
        diagnosis = Diagnosis(comparison, mismatch, self._file_cap, self._was_right)
        if mismatch.without_scores and any(earlier.is_beside_scores for earlier in result.differences):
            self._refine_window(diagnosis)
            return False

        cause = diagnosis.cause()
        for difference in cause.differences:
            result.add_difference(replace(difference, is_beside_scores=mismatch.without_scores))
        if mismatch.without_scores and any(found.code is codes.ATTENTION_MASK for found in cause.differences):
            result.masks = mask_pair(mismatch)
        comparison.settings = {**comparison.settings, **cause.settings}
        if not mismatch.without_scores and not cause.settings:
            self._only_mask = True
        return bool(cause.settings)

    def _refine_window(self, diagnosis: Diagnosis) -> None:
        """Replace "no window" with the file's window, if the step's last token shows one.

        A window that is too long looks like none, until a sequence goes past it too.
        """
        differences = self._result.differences
        for index, difference in enumerate(differences):
            setting = difference.setting
            if setting and setting.name == "window" and setting.own is None:
                at_last_token = replace(diagnosis.mismatch, token=diagnosis.mismatch.step.size.tokens - 1)
                refined = replace(diagnosis, mismatch=at_last_token).other_range()
                if refined and refined.setting and refined.setting.own:
                    differences[index] = replace(refined, is_beside_scores=True)


def _badness(case: Case) -> tuple[bool, float]:
    return case.status != "passed", case.margin.share if case.margin else 0
