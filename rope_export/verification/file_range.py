"""Cuts the range down to what a file takes, and reports a file or a check that stops short of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from rope_export.core.position_range import IMAGE_SIDE, PositionRange, RangeOrigin
from rope_export.detect.tables.survey import LONGEST_PROMPT
from rope_export.onnx_files.interface.signature import Signature
from rope_export.sources.variant import Variant
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.outcomes import CONTEXT, OUTPUTS, REACH, ROPE, RUNS, Failed, Outcome, Passed, Unknown
from rope_export.verification.against import Against

RAISE_THE_RANGE = "Export it with sizes and tables that reach so far, or lower --max-position."
SAY_SO = "None is needed if you never go further. --max-position says where you stop."


@dataclass(frozen=True)
class SweepRange:
    """How far a file's tables are compared: in positions, or in patches along a side."""

    # The tables must reach this far.
    needed: int
    # They are compared at every position up to here, unless they are shown to end before.
    swept: int
    # And they are sampled up to here, where the source states no length and the file goes on.
    sampled: int

    @classmethod
    def of(cls, variant: Variant, signature: Signature, max_position: int | None) -> Self:
        """Cut the variant's range to the signature's limits, which `read_within_limits` has confirmed."""
        wanted = variant.position_range(max_position)
        file_count = None if signature.last_position is None else signature.last_position + 1
        if wanted.origin is RangeOrigin.ASKED:
            needed = swept = sampled = wanted.count
        elif wanted.origin is RangeOrigin.IMAGE:
            needed = swept = sampled = min(wanted.count, file_count or IMAGE_SIDE)
        elif file_count or wanted.is_stated:
            swept = sampled = file_count or wanted.count
            needed = min(swept, signature.capacity or swept)
        else:
            needed = 1
            swept = LONGEST_PROMPT
            sampled = wanted.count

        # Only given positions can go past a fixed length or a fixed cache.
        if signature.capacity and not (signature.takes_positions or signature.two_dimensional):
            sampled = min(sampled, signature.capacity)
        return cls(min(needed, sampled), min(swept, sampled), sampled)


@dataclass(frozen=True)
class OutputRange:
    """How far a file's outputs are compared."""

    wanted: PositionRange | None
    # Whether its RoPE was compared over the whole range, so that its outputs need not reach the end.
    rope_is_compared: bool = False
    # The last position in its tables, if they end inside the range.
    last_in_tables: int | None = None
    # The lengths at which an attention layer may change, where running it alone did not settle that.
    boundaries: Sequence[int] = ()

    @property
    def last_position(self) -> int | None:
        """The last position that a scenario may have, or None if nothing limits that."""
        ends = [] if self.last_in_tables is None else [self.last_in_tables]
        wanted = self.wanted
        # The usual grids are small, so an image's side matters only where the outputs must reach it.
        if wanted and wanted.is_stated and not (wanted.origin is RangeOrigin.IMAGE and self.rope_is_compared):
            ends.append(wanted.last)
        return min(ends, default=None)


def reach_outcomes(max_position: int | None, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the outcome of the claim that the checks reached --max-position, if that was given.

    Whatever kept them short of it, the run does not pass.
    """
    if max_position is None:
        return []
    last = _last_position_checked(outcomes)
    if last is None:
        return [Unknown(REACH, "no check went to its end")]
    if last >= max_position:
        return [Passed(REACH)]
    message = f"Position {max_position:,} was asked for, and the file was checked up to {last:,}."
    gap = finding(codes.UNTESTED_RANGE, message, remedy=RAISE_THE_RANGE)
    return [Unknown(REACH, f"only up to {last:,}", gap)]


def _last_position_checked(outcomes: Sequence[Outcome]) -> int | None:
    """Return the furthest position of a check that passed, or None if none did."""
    reached = {
        outcome.claim: outcome.coverage.last_position
        for outcome in outcomes
        if isinstance(outcome, Passed) and outcome.coverage
    }
    rope_has_gap = any(isinstance(outcome, Unknown) and outcome.claim == ROPE for outcome in outcomes)

    compared = []
    if ROPE in reached and not rope_has_gap:
        compared.append(reached[ROPE])
    if OUTPUTS in reached:
        compared.append(reached[OUTPUTS])
    # That the file runs so far is enough only where no numbers were compared.
    return max(compared, default=reached.get(RUNS))


def short_range_warnings(signature: Signature, against: Against, last_in_tables: int | None) -> list[Finding]:
    """Warn where a file was shown to stop before the model's range does."""
    wanted = against.position_range(max_position=None)
    if wanted is None:
        return []

    ends = [signature.last_position]
    is_grid = signature.two_dimensional or wanted.origin is RangeOrigin.IMAGE
    # Given positions can go past a fixed number of tokens, but not past the end of a cache.
    if signature.capacity and not is_grid and (signature.decodes or not signature.takes_positions):
        ends.append(signature.capacity - 1)
    # Tables that end short of a stated length, with nothing in the file to say so, are an error already.
    if not wanted.is_stated:
        ends.append(last_in_tables)

    last = min((end for end in ends if end is not None), default=wanted.last)
    return [stops_early(last, wanted)] if last < wanted.last else []


def stops_early(last: int, wanted: PositionRange) -> Finding:
    """Return the warning for a file whose last position comes before the end of the range."""
    if wanted.is_stated:
        model_range = f"the model's range goes to {wanted.last:,}"
    else:
        model_range = "the source states no length"
    message = f"The file stops after position {last:,}, and {model_range}."
    return replace(finding(codes.ROPE_RANGE, message, remedy=SAY_SO), severity="warning")


def context_outcomes(context_length: int, signature: Signature, last_in_tables: int | None) -> list[Outcome]:
    """Return a failure if the file stops before the last token that onnxruntime-genai may give it."""
    ends = [end for end in (signature.last_position, last_in_tables) if end is not None]
    tokens = min(ends, default=context_length) + 1
    if tokens >= context_length:
        return []
    message = (
        f"The file takes {tokens:,} tokens, and genai_config.json has context_length {context_length:,}."
    )
    remedy = "`rope-export fix` on the folder sizes the tables. Or lower context_length."
    return [Failed(CONTEXT, finding(codes.ROPE_RANGE, message, remedy=remedy))]
