"""What each kind of error makes of a case."""

import pytest

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.margins import Margin
from rope_export.runtimes.weightless.evaluator import UnknownError
from rope_export.verification.running.cases import Case

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("error", "may_refuse", "status"),
    [
        (NotRunError, False, "not_run"),
        (UnknownError, False, "not_run"),
        (RunError, True, "not_run"),
        (RunError, False, "failed"),
    ],
)
def test_a_case_that_raises_never_passes(error, may_refuse, status):
    case = Case("7 tokens")
    with case.recording_errors(lambda _: may_refuse):
        raise error("the cause")
    assert case.status == status
    assert "the cause" in case.reason


def test_any_other_error_ends_the_run():
    with pytest.raises(KeyError), Case("7 tokens").recording_errors():
        raise KeyError


def test_the_worst_margin_is_kept():
    case = Case("7 tokens")
    for against, share in (("float64", 0.2), ("float64", 0.7), ("eager", 0.5), ("float64", 0.1)):
        case.add_margin(Margin(against, share=share))
    assert case.margin == Margin("float64", share=0.7)
