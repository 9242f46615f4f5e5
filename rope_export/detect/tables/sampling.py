"""Computes a site's cos and sin at any step, also one that a file of fixed sizes needs many runs for.

A sample is the phasors, cos + i sin, that the file gives for each token of a step.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rope_export.core.errors import NotRunError, RequestError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import MAX_POSITIONS, Size
from rope_export.detect.sites import RopeSite
from rope_export.detect.tables.fitting import Allowance
from rope_export.detect.tables.table import cone_inputs
from rope_export.onnx_files.dataflow import downstream
from rope_export.onnx_files.interface.signature import Role, TensorInfo
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator, UnknownError
from rope_export.system.memory import available_memory

# This many tables of one size are held at a time.
TABLES_IN_MEMORY = 12
BYTES_PER_ENTRY = 4
# Tables of up to this many entries are taken to fit, without asking how much memory is free.
FEW_ENTRIES = 2**20
# A widened file is tried on this many of its own steps, with positions below the second number.
TRIAL_STEPS = 3
TRIAL_POSITIONS = 7
# Where a step rotates the past again, the rows of a past up to this length are looked at too.
PAST_ROWS_COMPARED = 2**15
# A step after a past of up to this length shows whether the file makes tables for the whole sequence.
TRIAL_PAST = 2**12
# Such a file is compared as far as this many positions times pairs, for which its tables take gigabytes.
MOST_REMADE_ENTRIES = 2**27
# These turn a NaN into a number.
SCRUBS_NAN = re.compile(r"^IsNaN$|QuantizeLinear|QuantizeMatMul")
COUNTERS = (Role.PAST_LENGTH, Role.TOTAL_LENGTH, Role.LAST_INDEX, Role.CACHE_POSITIONS)


@dataclass(frozen=True)
class Sample:
    step: Step
    # `[batch or 1, tokens, pairs]`: cos + i sin for each pair's first channel.
    phasors: np.ndarray
    # The same for its second channel, if that differs.
    second: np.ndarray | None = None


class Sampler:
    """Takes samples of one site's tables."""

    def __init__(self, evaluator: PartialEvaluator, site: RopeSite, probes: list[Evaluation]) -> None:
        self.site = site
        self.signature = evaluator.feeder.signature
        self._evaluator = evaluator
        self._probes = probes
        self.probe = next(filter(site.runs_in, probes), probes[0])
        names = {value.name for value in cone_inputs(site.tables)}
        # The roles of the inputs that the tables are computed from.
        self.roles = {info.role for info in self.signature.inputs if info.name in names}

    @property
    def continues(self) -> bool:
        """Whether a step can follow others."""
        return self.signature.decodes or bool(self.signature.having(*COUNTERS))

    @property
    def tables_are_inputs(self) -> bool:
        return not self.roles.isdisjoint((Role.COS, Role.SIN, Role.TABLES))

    @cached_property
    def rotates_past(self) -> bool:
        """Whether the keys are kept unrotated, and all are rotated at each step."""
        with_past = (probe for probe in self._probes if probe.step.past)
        probe = next(filter(self.site.runs_in, with_past), None)
        if probe is None or "tokens" not in self.site.pattern.rows:
            return False
        phasors, _ = self.site.phasors(probe)
        return phasors.shape[1] in (probe.step.total, self.signature.slots)

    @cached_property
    def remakes_tables(self) -> bool:
        """Whether each step computes rows for its whole past too, so that it costs as much as a prompt."""
        if not self.continues or self.signature.capacity:
            return False
        past = min(TRIAL_PAST, self.signature.last_position or TRIAL_PAST)
        evaluation = self._evaluator.at(Step(self.signature.fitted(Size(1)), past=past))
        with suppress(RunError, RequestError):  # This only chooses the steps, which meet the error again.
            self.site.phasors(evaluation)
        # A mask has one element for each query and key, and is no table.
        columns = max(len(self.site.pattern.read), evaluation.step.size.tokens + 1)
        return evaluation.most_elements >= past * columns

    @property
    def longest_sequence(self) -> int:
        """The most tokens, with the past, that a step may have."""
        if self.remakes_tables:
            return MOST_REMADE_ENTRIES // len(self.site.pattern.read)
        return MAX_POSITIONS

    def require_affordable(self, step: Step) -> None:
        """Raise NotRunError if the step's tables are too long to compute."""
        if step.past > TRIAL_PAST and step.total > self.longest_sequence:
            raise NotRunError(
                "the file computes its tables for the whole sequence at each step, "
                f"and such a file is compared up to position {self.longest_sequence - 1:,}"
            )

    @cached_property
    def allowance(self) -> Allowance:
        return self.site.allowance(self.probe)

    def samples(self, step: Step) -> Iterator[Sample]:
        """Yield the step's sample, or one for each run that the file needs.

        There is none where the site's branch is not taken.

        Raises:
            RunError: The file has no tables there.
            NotRunError: The tables would not fit in memory.
        """
        self.require_affordable(step)
        fixed_tokens = None if step.size.grid else self.signature.fixed("tokens")
        if fixed_tokens in (None, step.size.tokens):
            yield from self._sample(self._evaluator, step)
        elif self._widened:
            yield from self._sample(self._widened, step)
        else:
            yield from self._samples_in_parts(step, fixed_tokens or 1)

    def refuses(self, step: Step) -> bool:
        """Tell whether the step's last token gets an error, or a NaN that reaches the outputs.

        Raises:
            UnknownError, NotRunError: The tables could not be computed, which shows nothing.
        """
        try:
            samples = list(self.samples(step))
        except UnknownError:
            raise
        except RunError:
            return True
        if not samples:
            return True
        return bool(np.isnan(samples[-1].phasors[:, -1]).any()) and self._keeps_nan

    @cached_property
    def _keeps_nan(self) -> bool:
        """Whether a NaN in the tables meets no node that would turn it into a number."""
        reached = downstream(self._evaluator.model.graph, (table.value for table in self.site.tables))
        scrubbing = (node for node in self._evaluator.flow.order if SCRUBS_NAN.search(node.op_type))
        return reached.isdisjoint(node.outputs[0] for node in scrubbing)

    def runs_needed(self, tokens: int) -> int:
        """Return how many evaluations it takes to sample this many tokens."""
        fixed_tokens = self.signature.fixed("tokens")
        if fixed_tokens is None or self._widened:
            return 1
        return _divided_up(tokens, fixed_tokens)

    @cached_property
    def _widened(self) -> PartialEvaluator | None:
        """An evaluator that takes any number of tokens, if its tables are those of the file's own steps."""
        signature = self.signature
        fixed_tokens = signature.fixed("tokens") or 1
        # A fixed cache or length leaves few enough steps, unless the positions are free to go past it.
        if signature.capacity and self.roles != {Role.POSITIONS}:
            return None

        freed_axes = ("tokens",) if signature.decodes else ("tokens", "total")
        inputs = tuple(_with_dynamic_axes(info, freed_axes) for info in signature.inputs)
        feeder = replace(self._evaluator.feeder, signature=replace(signature, inputs=inputs, settled={}))
        widened = self._evaluator.widened(feeder, fixed_tokens)
        return widened if self._agrees_with_parts(widened, fixed_tokens) else None

    def _agrees_with_parts(self, widened: PartialEvaluator, fixed_tokens: int) -> bool:
        """Tell whether one long step of the widened file gives the tables of several of the file's own."""
        size = replace(self.signature.fitted(Size(fixed_tokens)), tokens=TRIAL_STEPS * fixed_tokens)
        # The positions stay small, so that no threshold lies between the parts.
        positions = np.indices((3, size.batch, size.tokens)).sum(axis=0) % TRIAL_POSITIONS
        step = Step(size, positions if Role.POSITIONS in self.roles else None)
        try:
            [whole] = self._sample(widened, step)
            parts = list(self._samples_in_parts(step, fixed_tokens))
        except (RunError, NotRunError, ValueError):
            return False
        return np.array_equal(whole.phasors, np.concatenate([part.phasors for part in parts], axis=1))

    def _samples_in_parts(self, step: Step, tokens: int) -> Iterator[Sample]:
        for part in self._parts(step, tokens):
            yield from self._sample(self._evaluator, part)

    def _parts(self, step: Step, tokens: int) -> Iterator[Step]:
        """Split a step into steps that have this many tokens."""
        capacity = self.signature.capacity
        for start in range(0, step.size.tokens, tokens):
            if step.positions is None and self.continues and not self.signature.needs_full_past:
                positions = None
                past = step.past + start
            else:
                # The last part is filled up with copies of the last token.
                indices = np.minimum(np.arange(start, start + tokens), step.size.tokens - 1)
                positions = step.positions_on(3)[..., indices]
                past = step.past
            if capacity:
                past = min(past, capacity - tokens)

            mask = None
            if step.mask is not None:
                padded = np.pad(step.mask, ((0, 0), (0, tokens)), constant_values=True)
                mask = padded[:, : past + tokens]
            yield Step(replace(step.size, tokens=tokens), positions, past, mask)

    def _sample(self, evaluator: PartialEvaluator, step: Step) -> Iterator[Sample]:
        """Yield the sample of one run, and then one of the whole sequence if the run rotates its past too."""
        size = step.size
        rows_made = step.total if step.past > TRIAL_PAST and self.remakes_tables else size.tokens
        entries = size.batch * rows_made * max(form.width for form in self.site.pattern.forms)
        if entries > FEW_ENTRIES and BYTES_PER_ENTRY * TABLES_IN_MEMORY * entries > available_memory():
            raise NotRunError(f"the tables for {size} would not fit in memory")

        fed = step
        if self.signature.needs_full_past and Role.POSITIONS in self.roles:
            full_past = self.signature.fixed("past") or 0
            fed = replace(step, positions=step.positions_on(3), past=full_past, mask=None)
        stretch = self.signature.positions_per_token
        if stretch > 1:
            fed = replace(step, size=size.with_tokens(_divided_up(size.tokens, stretch)))
            step = replace(step, size=size.with_tokens(stretch * fed.size.tokens))

        evaluation = evaluator.at(fed)
        try:
            if not self.site.runs_in(evaluation):
                return
            phasors, second = self.site.phasors(evaluation)
        except MemoryError as error:
            raise NotRunError(f"the tables for {size} do not fit in memory") from error
        except RequestError as error:
            raise NotRunError(error.cause.rstrip(".")) from error

        rows = phasors.shape[1]
        if size.grid and rows >= size.tokens:
            step = replace(step, size=replace(size, tokens=rows))
        first_by_token = self._by_token(phasors, step)
        second_by_token = None if second is None else self._by_token(second, step)
        if size.grid and evaluator.feeder.layouts:
            # The tower has an order of its own, and a sample runs over the grid row by row.
            patch_rows, patch_columns = evaluator.feeder.layouts.at(step).positions
            order = np.lexsort((patch_columns, patch_rows))
            first_by_token = first_by_token[:, order]
            second_by_token = None if second_by_token is None else second_by_token[:, order]
        yield Sample(step, first_by_token, second_by_token)

        is_plain = step.positions is None and step.mask is None and 0 < step.past <= PAST_ROWS_COMPARED
        if is_plain and rows == step.total and self.rotates_past:
            yield Sample(Step(size.with_tokens(step.total)), phasors, second)

    def _by_token(self, phasors: np.ndarray, step: Step) -> np.ndarray:
        """Return the phasors with one row for each of the step's tokens, or raise RunError."""
        batch, rows, pairs = phasors.shape
        size = step.size
        if rows == size.tokens:
            return phasors
        # A runtime broadcasts a lone row, even the last of a table that was cut too short.
        if rows == 1:
            return np.broadcast_to(phasors, (batch, size.tokens, pairs))
        if (batch, rows) == (1, size.batch * size.tokens) and not self.rotates_past:
            return phasors.reshape(size.batch, size.tokens, pairs)

        covers_the_cache = self.signature.decodes and rows in (step.total, self.signature.slots)
        if covers_the_cache and self.signature.cache_layout == "left-padded":
            return phasors[:, -size.tokens :]
        if covers_the_cache and rows >= step.total:
            return phasors[:, step.past : step.total]
        raise RunError(f"The tables have {rows:,} rows for {size.tokens:,} tokens.")


def _with_dynamic_axes(info: TensorInfo, axes: tuple[str, ...]) -> TensorInfo:
    lengths = zip(info.axes, info.shape, strict=True)
    return replace(info, shape=tuple(None if axis in axes else length for axis, length in lengths))


def _divided_up(count: int, divisor: int) -> int:
    """Divide, and round up."""
    return (count + divisor - 1) // divisor
