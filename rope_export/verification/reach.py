"""Whether the checks went as far as was asked, and the warning for a file that stops short of its model."""

from collections.abc import Sequence
from dataclasses import replace

from rope_export.onnx_files.interface.signature import Signature
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.outcomes import OUTPUTS, REACH, ROPE, RUNS, Outcome, Passed, Unknown
from rope_export.verification.against import Against

RAISE_THE_RANGE = "Export it with sizes and tables that reach so far, or lower --max-position."
SAY_SO = "None is needed if you never go further. --max-position says where you stop."


def reach_outcomes(max_position: int | None, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Whatever kept the checks short of the position that was asked for, the run does not pass."""
    if max_position is None:
        return []
    reached = {
        each.claim: each.coverage.last_position
        for each in outcomes
        if isinstance(each, Passed) and each.coverage
    }
    has_gap = {each.claim for each in outcomes if isinstance(each, Unknown)}
    # That the file runs so far is enough only where no numbers were compared.
    compared = [
        reached[claim]
        for claim in (ROPE, OUTPUTS)
        if claim in reached and (claim != ROPE or ROPE not in has_gap)
    ]
    last = max(compared, default=reached.get(RUNS))
    if last is None:
        return [Unknown(REACH, "no check went to its end")]
    if last >= max_position:
        return [Passed(REACH)]
    message = f"Position {max_position:,} was asked for, and the file was checked up to {last:,}."
    return [
        Unknown(REACH, f"only up to {last:,}", finding(codes.UNTESTED_RANGE, message, remedy=RAISE_THE_RANGE))
    ]


def short_range_warnings(signature: Signature, against: Against, last_in_tables: int | None) -> list[Finding]:
    """Warn where a file was shown to stop before the model's range does."""
    count, ends = against.count(None), [signature.last_position]
    is_grid = signature.two_dimensional or any(each.rope.two_dimensional for each in against.variants)
    # Given positions can go past a fixed number of tokens, but not past the end of a cache.
    if signature.capacity and not is_grid and (signature.decodes or not signature.takes_positions):
        ends.append(signature.capacity - 1)
    has_length = is_grid or against.context is not None
    # Tables that end short of a stated length, with nothing in the file to say so, are an error already.
    if not has_length:
        ends.append(last_in_tables)
    last = min((each for each in ends if each is not None), default=None)
    if count is None or last is None or last + 1 >= count:
        return []
    return [stops_early(last, count if has_length else None)]


def stops_early(last: int, count: int | None) -> Finding:
    theirs = f"the model's range goes to {count - 1:,}" if count else "the source states no length"
    found = finding(codes.ROPE_RANGE, f"The file stops after position {last:,}, and {theirs}.", remedy=SAY_SO)
    return replace(found, severity="warning")
