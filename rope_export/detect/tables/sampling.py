"""A site's cos and sin at any step, also at those that a file of fixed sizes would need many runs for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rope_export.core.errors import NotRunError, RequestError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.detect.sites import RopeSite
from rope_export.detect.tables.fitting import Allowance
from rope_export.detect.tables.table import cone_inputs
from rope_export.onnx_files.dataflow import downstream
from rope_export.onnx_files.interface.signature import Role
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator, UnknownError
from rope_export.system.memory import available_memory

# Tables of one size that are held at a time, each of 4 bytes an entry.
TABLES_IN_MEMORY = 12
TRIAL_STEPS = 3
TRIAL_POSITIONS = 7
# Where a step rotates the past again, the rows of a past up to this length are looked at too.
PAST_ROWS_COMPARED = 2**15
# These turn a NaN into a number.
SCRUBS_NAN = re.compile(r"^IsNaN$|QuantizeLinear|QuantizeMatMul")
COUNTERS = (Role.PAST_LENGTH, Role.TOTAL_LENGTH, Role.LAST_INDEX, Role.CACHE_POSITIONS)


@dataclass(frozen=True)
class Sample:
    step: Step
    # `[batch or 1, tokens, pairs]`: cos + i sin for each pair's first channel, and its second if that
    # differs.
    phasors: np.ndarray
    second: np.ndarray | None = None


class Sampler:
    def __init__(self, evaluator: PartialEvaluator, site: RopeSite, probes: list[Evaluation]) -> None:
        self.site = site
        self.signature = evaluator.feeder.signature
        self._evaluator = evaluator
        self._probes = probes
        self.probe = next(filter(site.runs_in, probes), probes[0])
        names = {value.name for value in cone_inputs(site.tables)}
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
        probe = next((each for each in self._probes if each.step.past and self.site.runs_in(each)), None)
        if probe is None or "tokens" not in self.site.pattern.rows:
            return False
        return self.site.phasors(probe)[0].shape[1] in (probe.step.total, self.signature.slots)

    @cached_property
    def allowance(self) -> Allowance:
        return self.site.allowance(self.probe)

    def samples(self, step: Step) -> Iterator[Sample]:
        """One, or one for each run that the file needs. None where the site's branch is not taken.

        Raises RunError where the file has no tables, and NotRunError where they would not fit in memory.
        """
        each = None if step.size.grid else self.signature.fixed("tokens")
        if each in (None, step.size.tokens):
            yield from self._sample(self._evaluator, step)
        elif self._widened:
            yield from self._sample(self._widened, step)
        else:
            for part in self._parts(step, each or 1):
                yield from self._sample(self._evaluator, part)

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
        reached = downstream(self._evaluator.model.graph, (table.value for table in self.site.tables))
        scrubbing = (node for node in self._evaluator.flow.order if SCRUBS_NAN.search(node.op_type))
        return reached.isdisjoint(node.outputs[0] for node in scrubbing)

    def runs_needed(self, tokens: int) -> int:
        each = self.signature.fixed("tokens")
        return 1 if each is None or self._widened else -(-tokens // each)

    @cached_property
    def _widened(self) -> PartialEvaluator | None:
        """With any number of tokens, if the tables then come out as they do in the file's own steps."""
        signature = self.signature
        each = self.signature.fixed("tokens") or 1
        # A fixed cache or length leaves few enough steps, unless the positions are free to go past it.
        if signature.capacity and self.roles != {Role.POSITIONS}:
            return None
        freed = ("tokens",) if signature.decodes else ("tokens", "total")
        inputs = tuple(
            replace(
                info,
                shape=tuple(None if a in freed else n for a, n in zip(info.axes, info.shape, strict=True)),
            )
            for info in signature.inputs
        )
        feeder = replace(self._evaluator.feeder, signature=replace(signature, inputs=inputs, settled={}))
        widened = self._evaluator.widened(feeder, each)
        size = signature.fitted(Size(each))
        size = replace(size, tokens=TRIAL_STEPS * each)
        # They stay small, so that no threshold lies between the parts.
        positions = np.indices((3, size.batch, size.tokens)).sum(axis=0) % TRIAL_POSITIONS
        step = Step(size, positions if Role.POSITIONS in self.roles else None)
        try:
            [whole] = self._sample(widened, step)
            parts = [one for part in self._parts(step, each) for one in self._sample(self._evaluator, part)]
        except (RunError, NotRunError, ValueError):
            return None
        return (
            widened
            if np.array_equal(whole.phasors, np.concatenate([one.phasors for one in parts], axis=1))
            else None
        )

    def _parts(self, step: Step, each: int) -> Iterator[Step]:
        room = self.signature.capacity
        for start in range(0, step.size.tokens, each):
            past = step.past + start if self.continues else 0
            positions = None
            if step.positions is not None or not self.continues or self.signature.needs_full_past:
                positions = step.positions_on(3)[
                    ..., np.minimum(np.arange(start, start + each), step.size.tokens - 1)
                ]
                past = step.past
            mask = None if step.mask is None else np.pad(step.mask, ((0, 0), (0, each)), constant_values=True)
            past = min(past, room - each) if room else past
            yield Step(
                replace(step.size, tokens=each),
                positions,
                past,
                None if mask is None else mask[:, : past + each],
            )

    def _sample(self, evaluator: PartialEvaluator, step: Step) -> Iterator[Sample]:
        size = step.size
        pattern = self.site.pattern
        entries = size.batch * size.tokens * max(form.width for form in pattern.forms)
        if entries > 2**20 and 4 * TABLES_IN_MEMORY * entries > available_memory():
            raise NotRunError(f"the tables for {size} would not fit in memory")
        fed = step
        if self.signature.needs_full_past and Role.POSITIONS in self.roles:
            fed = replace(
                step, positions=step.positions_on(3), past=self.signature.fixed("past") or 0, mask=None
            )
        if (stretch := self.signature.positions_per_token) > 1:
            fed = replace(step, size=size.with_tokens(-(-size.tokens // stretch)))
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
        if size.grid and phasors.shape[1] >= size.tokens:
            step = replace(step, size=replace(size, tokens=phasors.shape[1]))
        yield Sample(
            step, self._by_token(phasors, step), None if second is None else self._by_token(second, step)
        )
        is_plain = step.positions is None and step.mask is None and 0 < step.past <= PAST_ROWS_COMPARED
        if is_plain and phasors.shape[1] == step.total and self.rotates_past:
            yield Sample(Step(size.with_tokens(step.total)), phasors, second)

    def _by_token(self, phasors: np.ndarray, step: Step) -> np.ndarray:
        (batch, rows, pairs) = phasors.shape
        size = step.size
        if rows == size.tokens:
            return phasors
        # A runtime broadcasts a lone row, even the last of a table that was cut too short.
        if rows == 1:
            return np.broadcast_to(phasors, (batch, size.tokens, pairs))
        if (batch, rows) == (1, size.batch * size.tokens) and not self.rotates_past:
            return phasors.reshape(size.batch, size.tokens, pairs)
        is_last = self.signature.cache_layout == "left-padded"
        if (
            self.signature.decodes
            and rows in (step.total, self.signature.slots)
            and (is_last or rows >= step.total)
        ):
            return phasors[:, -size.tokens :] if is_last else phasors[:, step.past : step.total]
        raise RunError(f"The tables have {rows:,} rows for {size.tokens:,} tokens.")
