"""Every case in which a run passes although a claim that it must show failed or is unknown.

A claim that the arguments cannot give, such as the outputs without weights, is waived in `obligations`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from rope_export.verdict import codes, outcomes
from rope_export.verdict.outcomes import Claim, Failed, Gap, Outcome, Passed, Unknown

Problem = Failed | Unknown


@dataclass(frozen=True)
class Shown:
    """Answers what the outcomes of a run have shown, before anything is excused."""

    outcomes: Sequence[Outcome]
    ignored: Collection[str]

    def holds(self, claim: Claim, but_for: Gap | None = None) -> bool:
        """Tell whether a claim passed with no problem, or with none but unknowns of the kind `but_for`."""
        own = [outcome for outcome in self.outcomes if outcome.claim == claim]
        problems = [outcome for outcome in own if not isinstance(outcome, Passed)]
        is_clean = all(isinstance(outcome, Unknown) and outcome.gap is but_for for outcome in problems)
        return is_clean and any(isinstance(outcome, Passed) for outcome in own)

    @property
    def outputs_are_the_models(self) -> bool:
        """Whether the outputs agree, in a comparison that a wrong RoPE would have failed."""
        own = [
            outcome
            for outcome in self.outcomes
            if outcome.claim == outcomes.OUTPUTS and not self._is_extra(outcome)
        ]
        agree = Shown(own, self.ignored).holds(outcomes.OUTPUTS, but_for=Gap.QUANTIZATION_LOSS)
        return agree and self.holds(outcomes.CONTROL)

    def is_ignored(self, problem: Problem) -> bool:
        return problem.finding is not None and problem.finding.code in self.ignored

    def _is_extra(self, outcome: Outcome) -> bool:
        """Tell whether it is about an output that the model lacks, which says nothing against the others."""
        return _has_code(outcome, codes.UNMATCHED_OUTPUT)


@dataclass(frozen=True)
class Excuse:
    name: str
    applies: Callable[[Problem, Shown], bool]
    # What the finding becomes, and its remedy if that changes. With None, it is not reported as a finding.
    severity: Literal["warning", "ignored"] | None
    remedy: str = ""


def _has_code(outcome: Outcome, code: codes.Code) -> bool:
    return (
        not isinstance(outcome, Passed) and outcome.finding is not None and outcome.finding.code == code.name
    )


def _has_gap(problem: Problem, gap: Gap) -> bool:
    return isinstance(problem, Unknown) and problem.gap is gap


def _was_ignored(problem: Problem, shown: Shown) -> bool:
    return shown.is_ignored(problem)


def _tables_are_inputs(problem: Problem, shown: Shown) -> bool:
    return _has_gap(problem, Gap.TABLES_ARE_INPUTS)


def _is_part_of_a_model(problem: Problem, shown: Shown) -> bool:
    return _has_gap(problem, Gap.PART_OF_A_MODEL)


def _has_no_self_attention(problem: Problem, shown: Shown) -> bool:
    return _has_gap(problem, Gap.ROPE_ALONE) or _has_gap(problem, Gap.NO_SELF_ATTENTION)


def _rope_decides(problem: Problem, shown: Shown) -> bool:
    has_fault = any(
        isinstance(outcome, Failed) and outcome.claim == outcomes.ROPE for outcome in shown.outcomes
    )
    return has_fault and _has_gap(problem, Gap.ROPE_DIFFERS)


def _is_further_output(problem: Problem, shown: Shown) -> bool:
    return _has_gap(problem, Gap.FURTHER_OUTPUT)


def _has_no_limit_on_its_loss(problem: Problem, shown: Shown) -> bool:
    return _has_gap(problem, Gap.QUANTIZATION_LOSS)


def _outputs_stood_in(problem: Problem, shown: Shown) -> bool:
    is_unread = isinstance(problem, Unknown) and problem.claim in (outcomes.ROPE, outcomes.ATTENTION)
    return (is_unread or problem.claim == outcomes.ALL_LAYERS) and shown.outputs_are_the_models


def _weights_make_up_for_it(problem: Problem, shown: Shown) -> bool:
    return isinstance(problem, Failed) and problem.weights_may_explain and shown.outputs_are_the_models


def _rope_itself_was_compared(problem: Problem, shown: Shown) -> bool:
    return problem.claim == outcomes.CONTROL and shown.holds(outcomes.ROPE)


def _min_snr_stood_in(problem: Problem, shown: Shown) -> bool:
    return _has_gap(problem, Gap.QUANTIZED_WEIGHTS) and shown.holds(outcomes.MIN_SNR)


# The first that applies decides.
EXCUSES = (
    Excuse("--ignore", _was_ignored, "ignored"),
    Excuse("tables are inputs", _tables_are_inputs, None),
    Excuse("part of a model", _is_part_of_a_model, None),
    Excuse("no self-attention", _has_no_self_attention, None),
    Excuse("the RoPE's fault decides", _rope_decides, None),
    Excuse("a further output", _is_further_output, "warning", "None is needed if you do not rely on it."),
    Excuse("no --min-snr", _has_no_limit_on_its_loss, None),
    Excuse("outputs stood in", _outputs_stood_in, "warning", "None is needed: the outputs stood in for it."),
    Excuse(
        "weights make up for it",
        _weights_make_up_for_it,
        "warning",
        "None is needed: the outputs are the model's, so the weights make up for it.",
    ),
    Excuse(
        "RoPE was compared",
        _rope_itself_was_compared,
        "warning",
        "None is needed: the RoPE itself was compared.",
    ),
    Excuse(
        "--min-snr stood in",
        _min_snr_stood_in,
        "warning",
        "None is needed if --min-snr is high enough to tell this model from another.",
    ),
)


def excuse_for(problem: Problem, shown: Shown) -> Excuse | None:
    return next((excuse for excuse in EXCUSES if excuse.applies(problem, shown)), None)
