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
from rope_export.verdict.results import NotChecked, Report, Subject

NO_RESULT = "the check did not reach its end"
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
    """Judge one graph. This is a pure function of its arguments."""
    shown = Shown(observed.outcomes, ignored)
    judgements = [_judged(each, shown) for each in _with_unasked(obligations, observed.outcomes)]
    findings = [found for each in judgements for found in each.findings]
    has_error = any(found.severity == "error" for found in findings)
    # After one fault, the checks that it cut short need no findings of their own.
    findings += [
        _not_shown(each)
        for each in judgements
        if not each.is_met and (each.obligation.is_demanded or not has_error)
    ]
    findings += [
        replace(each, severity="ignored") if each.code in ignored else each for each in observed.warnings
    ]
    known = {each.obligation.claim.name for each in judgements if not each.unknown_because}
    report = Report(
        passed=not has_error and all(each.is_met for each in judgements),
        checked=[evidence for evidence in get_args(Evidence) if evidence in known],
        not_checked=[
            NotChecked(each.obligation.claim.name, each.unknown_because)
            for each in judgements
            # The control only vouches for the outputs, and has a finding of its own.
            if each.unknown_because and each.obligation.claim != CONTROL
        ],
        coverage=[each.coverage for each in judgements if each.coverage and not each.unknown_because],
        findings=[replace(found, subject=subject.title) for found in findings],
        ignored=list(ignored),
    )
    report.extend_details(observed)
    return report


def _with_unasked(obligations: Sequence[Obligation], outcomes: Sequence[Outcome]) -> list[Obligation]:
    """Whatever was examined counts too, so that no fault is lost for want of an obligation.

    Some claims arise only from what a file turns out to be, such as quantized or one part of a model.
    """
    by_claim = {each.claim: each for each in obligations}
    examined = {each.claim: by_claim.get(each.claim, Obligation(each.claim)) for each in outcomes}
    # The order of the analyses puts a cause before its symptoms.
    return list((examined | by_claim).values())


def _judged(obligation: Obligation, shown: Shown) -> _Judgement:
    own = [each for each in shown.outcomes if each.claim == obligation.claim]
    problems: list[Problem] = [each for each in own if not isinstance(each, Passed)]
    has_fault = any(isinstance(each, Failed) and not excuse_for(each, shown) for each in own)
    has_ended = any(isinstance(each, Passed | Unknown) for each in own)
    # The analysis never ran, or it stopped at a fault that is excused and so says nothing of the rest.
    if not has_fault and not has_ended:
        problems.append(Unknown(obligation.claim, obligation.waiver or NO_RESULT))
    judgement = _Judgement(obligation)
    for problem in problems:
        _add_problem(judgement, problem, shown)
    coverages = (each.coverage for each in own if not isinstance(each, Unknown))
    judgement.coverage = next(filter(None, coverages), None)
    return judgement


def _add_problem(judgement: _Judgement, problem: Problem, shown: Shown) -> None:
    obligation, excuse = judgement.obligation, excuse_for(problem, shown)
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
    name, reason = judgement.obligation.claim.name, judgement.unknown_because
    if judgement.obligation.is_demanded:
        return finding(
            codes.NOT_CHECKED, f"--require asks for {name}, which was not checked: {reason}.", remedy=DEMANDED
        )
    return finding(codes.NOT_CHECKED, f"A pass needs {name}, which was not checked: {reason}.")
