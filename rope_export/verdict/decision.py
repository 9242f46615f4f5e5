"""The one place that decides whether a graph passes. A pass needs every obligation shown or excused."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from rope_export.verdict import codes
from rope_export.verdict.coverage import Coverage, Evidence
from rope_export.verdict.excuses import Problem, Shown, excuse_for
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.obligations import Obligation
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import CONTROL, Failed, Outcome, Passed, Unknown
from rope_export.verdict.results import NotChecked, Report, Subject, combined

NO_RESULT = "the check did not reach its end"
NO_ROPE_CHECKED = "Name the folder of a model with RoPE. If its cos and sin are inputs, give its weights too."
DEMANDED = "Give the run what that evidence needs, or leave out --require."


@dataclass
class _Judgement:
    """What became of one obligation."""

    obligation: Obligation
    findings: list[Finding] = field(default_factory=list)
    # Why the claim is not known, whether or not that is excused.
    unknown_because: str = ""
    is_met: bool = True
    coverage: Coverage | None = None


def verdict(
    obligations: Sequence[Obligation], observed: Observations, subject: Subject, ignored: Collection[str] = ()
) -> Report:
    """Judge one graph. This is a pure function of its arguments.

    Args:
        obligations: What must be shown.
        observed: What the analyses found.
        subject: The graph, as the report names it.
        ignored: The codes that --ignore names.
    """
    shown = Shown(observed.outcomes, ignored)
    judgements = [_judged(obligation, shown) for obligation in _with_unasked(obligations, observed.outcomes)]

    findings = [found for judgement in judgements for found in judgement.findings]
    has_error = any(found.severity == "error" for found in findings)
    for judgement in judgements:
        # After one fault, the checks that it cut short need no findings of their own.
        if not judgement.is_met and (judgement.obligation.is_demanded or not has_error):
            findings.append(_not_shown(judgement))
    for warning in observed.warnings:
        findings.append(replace(warning, severity="ignored") if warning.code in ignored else warning)

    report = Report(
        passed=not has_error and all(judgement.is_met for judgement in judgements),
        findings=[replace(found, subject=subject.title) for found in findings],
        ignored=list(ignored),
    )
    _list_evidence(report, judgements)
    report.extend_details(observed)
    return report


def _list_evidence(report: Report, judgements: Sequence[_Judgement]) -> None:
    """Fill in what was checked and how far, and what was not."""
    known = set()
    failed = set()
    for judgement in judgements:
        claim = judgement.obligation.claim
        if not judgement.unknown_because:
            known.add(claim.name)
            if any(found.severity == "error" for found in judgement.findings):
                failed.add(claim.name)
            if judgement.coverage:
                report.coverage.append(judgement.coverage)
        # The control only vouches for the outputs, and has a finding of its own.
        elif claim != CONTROL:
            report.not_checked.append(NotChecked(claim.name, judgement.unknown_because))
    report.checked = [evidence for evidence in get_args(Evidence) if evidence in known]
    report.failed = [evidence for evidence in report.checked if evidence in failed]


def _with_unasked(obligations: Sequence[Obligation], outcomes: Sequence[Outcome]) -> list[Obligation]:
    """Add an obligation for each claim that was examined unasked, so that no fault is lost.

    Some claims arise only from what a file turns out to be, such as quantized or one part of a model.
    """
    by_claim = {obligation.claim: obligation for obligation in obligations}
    examined = {outcome.claim: by_claim.get(outcome.claim, Obligation(outcome.claim)) for outcome in outcomes}
    # The order of the analyses puts a cause before its symptoms.
    return list((examined | by_claim).values())


def _judged(obligation: Obligation, shown: Shown) -> _Judgement:
    """Judge one obligation by the outcomes for its claim."""
    outcomes = [outcome for outcome in shown.outcomes if outcome.claim == obligation.claim]
    problems: list[Problem] = [outcome for outcome in outcomes if not isinstance(outcome, Passed)]
    has_fault = any(isinstance(outcome, Failed) and not excuse_for(outcome, shown) for outcome in outcomes)
    has_ended = any(isinstance(outcome, Passed | Unknown) for outcome in outcomes)
    # The analysis never ran, or it stopped at a fault that is excused and so says nothing of the rest.
    if not has_fault and not has_ended:
        problems.append(Unknown(obligation.claim, obligation.waiver or NO_RESULT))
    judgement = _Judgement(obligation)
    for problem in problems:
        _add_problem(judgement, problem, shown)
    coverages = (outcome.coverage for outcome in outcomes if not isinstance(outcome, Unknown))
    judgement.coverage = next(filter(None, coverages), None)
    return judgement


def _add_problem(judgement: _Judgement, problem: Problem, shown: Shown) -> None:
    """Add a failure or an unknown to a judgement, with the severity that any excuse or waiver leaves it."""
    obligation = judgement.obligation
    excuse = excuse_for(problem, shown)
    is_waived = isinstance(problem, Unknown) and bool(obligation.waiver)
    if isinstance(problem, Unknown):
        judgement.unknown_because = judgement.unknown_because or problem.reason
        if obligation.is_demanded or not (excuse or is_waived):
            judgement.is_met = False
    if problem.finding is None or (excuse and excuse.severity is None):
        return
    if excuse and excuse.severity:
        remedy = excuse.remedy or problem.finding.remedy
        judgement.findings.append(replace(problem.finding, severity=excuse.severity, remedy=remedy))
    else:
        judgement.findings.append(replace(problem.finding, severity="warning" if is_waived else "error"))


def _not_shown(judgement: _Judgement) -> Finding:
    """Return the finding for an obligation that is not met, and that has no finding of its own."""
    name = judgement.obligation.claim.name
    reason = judgement.unknown_because
    if judgement.obligation.is_demanded:
        return finding(
            codes.NOT_CHECKED, f"--require asks for {name}, which was not checked: {reason}.", remedy=DEMANDED
        )
    return finding(codes.NOT_CHECKED, f"A pass needs {name}, which was not checked: {reason}.")


def verdict_on_folder(name: str, reports: Sequence[Report]) -> Report:
    """Join the reports on a folder's files. It passes if they all do, and a RoPE was checked in one."""
    whole = combined(reports)
    # Where a model does not declare its RoPE, the outputs show it, with their control.
    is_rope_checked = any(file.has_rope and {"rope", "outputs"} & set(file.checked) for file in whole.files)
    if whole.passed and not is_rope_checked:
        whole.passed = False
        no_rope = finding(
            codes.NOT_CHECKED, "No RoPE was checked in any of its files.", remedy=NO_ROPE_CHECKED
        )
        whole.findings.append(replace(no_rope, subject=name))
    return whole
