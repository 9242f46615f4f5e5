"""The verdict as a pure function, with a test for each excuse. Nothing here needs a graph."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rope_export.verdict import codes
from rope_export.verdict.decision import verdict
from rope_export.verdict.excuses import EXCUSES
from rope_export.verdict.findings import finding
from rope_export.verdict.obligations import Request, obligations
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import (
    ALL_LAYERS,
    ANGLES,
    ATTENTION,
    CONTROL,
    FURTHER_OUTPUTS,
    MIN_SNR,
    OUTPUTS,
    ROPE,
    RULES,
    RUNS,
    Failed,
    Gap,
    Passed,
    Unknown,
    on_provider,
)
from rope_export.verdict.results import Subject, combined

pytestmark = pytest.mark.quick

SUBJECT = Subject(source="m", label="m", dtype="fp32", provider="cpu", target="portable", graph="model")
WITH_WEIGHTS = Request("check")
CONFIG_ONLY = Request("check", lacks_outputs="no weights")
EVERYTHING = (RULES, RUNS, ROPE, ATTENTION, OUTPUTS, CONTROL, ANGLES)


def fault(claim, code, **more):
    return Failed(claim, finding(code, "It is wrong."), **more)


def gap(claim, code=None, why=Gap.GAVE_UP):
    return Unknown(claim, "it gave up", code and finding(code, "It is not known."), why)


def judged(*outcomes, request=WITH_WEIGHTS, without=(), ignored=()):
    """Every claim has passed, but for those in `without`."""
    absent = {*without, *((OUTPUTS, CONTROL) if request.lacks_outputs else ())}
    passed = [Passed(claim) for claim in EVERYTHING if claim not in absent]
    return verdict(obligations(request), Observations(outcomes=[*passed, *outcomes]), SUBJECT, ignored)


def severities(report):
    return {found.code: found.severity for found in report.findings}


def test_a_pass_lists_its_evidence():
    report = judged()
    assert (report.passed, report.checked, report.not_checked) == (
        True,
        ["rules", "runs", "rope", "attention", "outputs"],
        [],
    )


@pytest.mark.parametrize("claim", [RULES, RUNS, ROPE, ATTENTION, OUTPUTS])
def test_silence_is_no_pass(claim):
    report = judged(without=[claim, CONTROL])
    assert (report.passed, severities(report)) == (False, {"not-checked": "error"})
    assert claim.name not in report.checked


def test_no_report_at_all_is_no_pass():
    assert not combined([])
    assert not verdict(obligations(WITH_WEIGHTS), Observations(), SUBJECT)


def test_a_waived_claim_is_listed_and_its_faults_still_count():
    report = judged(request=CONFIG_ONLY)
    assert report.passed
    assert [(each.what, each.reason) for each in report.not_checked] == [("outputs", "no weights")]
    assert not judged(fault(OUTPUTS, codes.MISMATCH), request=CONFIG_ONLY)


def test_a_fault_counts_without_an_obligation():
    assert not judged(fault(on_provider("any"), codes.MISMATCH))


def test_a_further_provider_must_give_its_result():
    request = Request("check", providers=("rknn",))
    assert not judged(request=request)
    assert judged(Passed(on_provider("rknn")), request=request)


def test_the_angles_are_needed_only_on_an_fp16_device():
    unknown = gap(ANGLES, codes.ANALYSIS_FAILED)
    assert severities(judged(unknown, without=[ANGLES])) == {"analysis-failed": "warning"}
    on_device = judged(unknown, without=[ANGLES], request=Request("check", fp16_device=True))
    assert severities(on_device) == {"analysis-failed": "error"}


def test_an_ignored_fault_does_not_stand_for_the_checks_that_it_cut_short():
    pairing = fault(ROPE, codes.ROPE_PAIRING)
    assert judged(pairing, request=CONFIG_ONLY, ignored=["rope-pairing"])
    assert not judged(pairing, request=CONFIG_ONLY, ignored=["rope-pairing"], without=[ROPE])


BLIND = gap(CONTROL, codes.BLIND)
UNREADABLE = gap(ROPE, codes.ROPE_UNREADABLE)
UNMATCHED_WEIGHTS = gap(OUTPUTS, codes.WEIGHTS, Gap.QUANTIZED_WEIGHTS)
PAIRING = fault(ROPE, codes.ROPE_PAIRING, weights_may_explain=True)
# By the excuse's name: a run that it lets pass, the finding that is left, and a run that it must not excuse.
ROWS = {
    "--ignore": (
        lambda: judged(fault(RULES, codes.TILE), ignored=["tile"]),
        {"tile": "ignored"},
        lambda: judged(fault(RULES, codes.TILE), ignored=["random"]),
    ),
    "tables are inputs": (
        lambda: judged(gap(ROPE, why=Gap.TABLES_ARE_INPUTS), request=CONFIG_ONLY),
        {},
        lambda: judged(gap(ROPE, why=Gap.TABLES_ARE_INPUTS), UNREADABLE, request=CONFIG_ONLY),
    ),
    "part of a model": (
        lambda: judged(gap(ALL_LAYERS, why=Gap.PART_OF_A_MODEL), request=CONFIG_ONLY),
        {},
        lambda: judged(fault(ALL_LAYERS, codes.ROPE_LAYERS), request=CONFIG_ONLY),
    ),
    "no self-attention": (
        lambda: judged(gap(ATTENTION, why=Gap.ROPE_ALONE), request=CONFIG_ONLY, without=[ATTENTION]),
        {},
        lambda: judged(gap(ATTENTION), request=CONFIG_ONLY, without=[ATTENTION]),
    ),
    "the RoPE's fault decides": (
        lambda: judged(
            PAIRING, gap(ATTENTION, why=Gap.ROPE_DIFFERS), request=CONFIG_ONLY, ignored=["rope-pairing"]
        ),
        {"rope-pairing": "ignored"},
        lambda: judged(gap(ATTENTION, why=Gap.ROPE_DIFFERS), request=CONFIG_ONLY),
    ),
    "a further output": (
        lambda: judged(gap(FURTHER_OUTPUTS, codes.UNMATCHED_OUTPUT, Gap.FURTHER_OUTPUT)),
        {"unmatched-output": "warning"},
        lambda: judged(gap(OUTPUTS, codes.UNMATCHED_OUTPUT)),
    ),
    "no --min-snr": (
        lambda: judged(gap(OUTPUTS, why=Gap.QUANTIZATION_LOSS)),
        {},
        lambda: judged(gap(OUTPUTS, why=Gap.QUANTIZATION_LOSS), UNMATCHED_WEIGHTS),
    ),
    "outputs stood in": (
        lambda: judged(UNREADABLE, without=[ROPE]),
        {"rope-unreadable": "warning"},
        lambda: judged(UNREADABLE, gap(OUTPUTS, codes.UNTESTED_RANGE), ignored=["untested-range"]),
    ),
    "weights make up for it": (
        lambda: judged(PAIRING),
        {"rope-pairing": "warning"},
        lambda: judged(PAIRING, request=CONFIG_ONLY),
    ),
    "RoPE was compared": (
        lambda: judged(BLIND, without=[CONTROL]),
        {"blind": "warning"},
        lambda: judged(BLIND, UNREADABLE, without=[CONTROL, ROPE]),
    ),
    "--min-snr stood in": (
        lambda: judged(UNMATCHED_WEIGHTS, Passed(MIN_SNR), without=[OUTPUTS, CONTROL]),
        {"weights": "warning"},
        lambda: judged(fault(OUTPUTS, codes.WEIGHTS), Passed(MIN_SNR), without=[OUTPUTS, CONTROL]),
    ),
}


@pytest.mark.parametrize("name", [excuse.name for excuse in EXCUSES])
def test_an_excuse(name):
    excused, left, not_excused = ROWS[name]
    assert (excused().passed, severities(excused())) == (True, left)
    assert not not_excused()


def test_require_overrules_a_waiver_and_an_excuse():
    assert not judged(request=Request("check", lacks_outputs="no weights", required=("outputs",)))
    assert not judged(UNREADABLE, without=[ROPE], request=Request("check", required=("rope",)))
    assert not judged(request=Request("check", lacks_tool="not installed", required=("tool",)))
    assert judged(request=Request("check", required=("rope", "outputs", "tool")))


claims = st.sampled_from([*EVERYTHING, MIN_SNR, ALL_LAYERS])
any_code = st.sampled_from(list(codes.CODES.values()))
outcomes = st.one_of(
    st.builds(Passed, claims),
    st.builds(fault, claims, any_code, weights_may_explain=st.booleans()),
    st.builds(gap, claims, st.none() | any_code, st.sampled_from(Gap)),
)


@settings(max_examples=300)
@given(st.lists(outcomes, max_size=4), st.sets(st.sampled_from(EVERYTHING), max_size=2), st.booleans())
def test_a_report_fails_just_when_it_has_an_error_and_lists_no_unknown_evidence(some, without, has_weights):
    report = judged(*some, without=without, request=WITH_WEIGHTS if has_weights else CONFIG_ONLY)
    assert report.passed == (not has_error(report))
    assert not {each.claim.name for each in some if isinstance(each, Unknown)} & set(report.checked)


def has_error(report):
    return any(found.severity == "error" for found in report.findings)


@settings(max_examples=300)
@given(st.lists(outcomes, max_size=4), st.sampled_from([RULES, RUNS, OUTPUTS]), any_code, st.booleans())
def test_nothing_makes_up_for_the_rules_the_runs_or_the_outputs(others, claim, code, is_fault):
    problem = fault(claim, code) if is_fault else gap(claim, code)
    assert not judged(problem, *others)
