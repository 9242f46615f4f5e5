"""Names the cause of a layer's mismatch, by finding what the reference would have to do to agree."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.scenarios import Scenario
from rope_export.detect.attention.scores import Setting
from rope_export.verdict import codes
from rope_export.verification.attention.comparison import Comparison, Mismatch, Style
from rope_export.verification.attention.fitting import best_factor
from rope_export.verification.differences import Difference

# Settings are fitted only in a step that is cheap to run many times.
MOST_FITTED_SCORES = 2**16
# Two vectors with such a cosine point the same way.
PARALLEL = 0.9999


@dataclass(frozen=True)
class Cause:
    differences: list[Difference]
    # With these, the reference agrees with the file in this step, so that the proof can go on.
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    comparison: Comparison
    mismatch: Mismatch
    # The soft cap that the file's nodes show.
    own_cap: float | None
    # Whether the scores were right in an earlier scenario.
    was_right_before: bool

    def cause(self) -> Cause:
        if not self.comparison.reference.is_model:
            text = f"attention sees more than the rotation of q and k, or v is changed; {self._place}"
            # A user's own model may do more too, and its outputs can then show that for a short prompt.
            return Cause([Difference(codes.ROPE_LAYERS, text, excusable=not self.was_right_before)])
        if not np.isfinite(self.mismatch.actual).all():
            code = codes.ATTENTION_SCORES if self.mismatch.step.mask is None else codes.ATTENTION_MASK
            return Cause([Difference(code, f"attention gives NaN or infinity; {self._place}")])
        if self.mismatch.without_scores and self.mismatch.style.gain == 1:
            return Cause([self.other_range() or self._other_values() or self._other_mask()])
        if self.mismatch.step.mask is not None and self.mismatch.style.gain > 1:
            return Cause(
                [Difference(codes.ATTENTION_MASK, f"padding is not hidden from large scores; {self._place}")]
            )
        return self._other_settings() or Cause([self._other_scores()])

    @property
    def _index(self) -> int:
        return self.mismatch.step.past + self.mismatch.token

    @property
    def _place(self) -> str:
        return f"they first differ at token {self._index:,} of {self.mismatch.scenario.label}"

    def other_range(self) -> Difference | None:
        """With equal scores the result is the mean of the values that the query sees, which shows a range."""
        found = self.mismatch
        shape = self.comparison.reference.shape
        values = found.answer.values[found.row, 0].astype(np.float64)
        result = found.actual[found.row, found.token, : values.shape[-1]]
        sums = np.pad(values.cumsum(axis=0), ((1, 0), (0, 0)))
        seen = np.arange(len(values))
        if found.answer.seen is not None:
            rows = np.broadcast_to(found.answer.seen, (len(found.actual), found.actual.shape[1], len(values)))
            seen = seen[rows[found.row, found.token]]
        if not len(seen) or len(seen) != seen[-1] - seen[0] + 1:
            return None
        first = int(seen[0])
        last = int(seen[-1])
        ranges = [(np.arange(end + 1), np.full(end + 1, end)) for end in {last, len(values) - 1}]
        ranges += [
            (np.full(len(values) - start, start), np.arange(start, len(values))) for start in {first, 0}
        ]
        starts, ends = (np.concatenate(each) for each in zip(*ranges, strict=True))
        cosines = _cosines(sums[ends + 1] - sums[starts], result)
        start = int(starts[cosines.argmax()])
        end = int(ends[cosines.argmax()])
        if cosines.max() < PARALLEL or (start, end) == (first, last):
            return None
        if end == last == self._index and found.step.mask is None:
            own = end - start + 1 if start else None
            agreed = max((step.total for step in self.comparison.steps_compared), default=0)
            # A window that is shorter than a sequence which was right is no window.
            if own != shape.window and min(filter(None, (own, shape.window))) >= max(agreed, 2):
                return _other_window(own, shape.window)
        padding = ", with padding" if found.step.mask is not None else ""
        return Difference(
            codes.ATTENTION_MASK,
            f"token {self._index:,} sees keys {start:,} to {end:,} in the file, "
            f"and {first:,} to {last:,} in the model{padding} ({found.scenario.label})",
        )

    def _other_values(self) -> Difference | None:
        scenario = self.mismatch.scenario
        if any(step.skipped for step in scenario.steps):
            return None
        found = self._replayed(scenario, Style(only_mask=True, same_values=True))
        if found is None:
            return None
        actual, expected = (array[found.row, found.token] for array in (found.actual, found.answer.result))
        has_empty_slots = self.comparison.file.inputs.feeder.signature.cache_layout != "growing"
        if has_empty_slots and _cosines(actual[None], expected)[0] > PARALLEL:
            return Difference(
                codes.ATTENTION_MASK, f"the file attends to empty slots of its cache; {self._place}"
            )
        if found.step.past and not found.token and found.step.past == scenario.steps[0].total > 1:
            return Difference(
                codes.ATTENTION_MASK, f"the cache does not return the values that went in; {self._place}"
            )
        if found.step.past + found.token:
            return Difference(
                codes.ROPE_LAYERS, f"v changes with its position, as if it were rotated; {self._place}"
            )
        text = "the result is wrong even for a single key, so v, the order of the heads or a sink differs"
        return Difference(codes.ATTENTION_SCORES, text)

    def _other_mask(self) -> Difference:
        what = "does not heed padding as the model does" if self.mismatch.step.mask is not None else ""
        return Difference(
            codes.ATTENTION_MASK, f"the file {what or 'sees other keys than the model'}; {self._place}"
        )

    def _other_settings(self) -> Cause | None:
        comparison = self.comparison
        step = self.mismatch.step
        shape = comparison.reference.shape
        if comparison.settings or step.size.tokens * step.total > MOST_FITTED_SCORES:
            return None
        differences = []
        settings = dict[str, Any]()
        if not np.isclose(self.own_cap or 0, shape.softcap or 0, rtol=comparison.score_unit):
            own = _cap_in_words(self.own_cap)
            wanted = _cap_in_words(shape.softcap)
            text = f"the file has {own} on its scores, and the model {wanted}"
            setting = Setting("softcap", self.own_cap, shape.softcap)
            differences.append(
                Difference(codes.ATTENTION_SCORES, f"{text}; they differ from token 1", setting=setting)
            )
            settings["softcap"] = self.own_cap
            if shape.softcap is None:
                # This model's code takes no cap, so it cannot follow the file.
                return Cause(differences)
            if comparison.error_with(self.mismatch, settings)[1]:
                return Cause(differences, settings)
        if self.was_right_before:
            return None
        factor = best_factor(
            lambda each: comparison.error_with(self.mismatch, settings | {"scaling": each * shape.scale})[0]
        )
        settings["scaling"] = factor * shape.scale
        if not comparison.error_with(self.mismatch, settings)[1]:
            return None
        text = f"the file scales its scores by {settings['scaling']:.5g}, and the model by {shape.scale:.5g}"
        setting = Setting("scale", settings["scaling"], shape.scale)
        differences.append(
            Difference(codes.ATTENTION_SCORES, f"{text}; they differ from token 1", True, setting=setting)
        )
        return Cause(differences, settings)

    def _other_scores(self) -> Difference:
        found = self.mismatch
        if found.style.gain != 1:
            size = "large" if found.style.gain > 1 else "small"
            text = (
                f"the result differs where q, k and v are {size}, as with a clip, a cap or a norm's epsilon"
            )
            return Difference(codes.ATTENTION_SCORES, f"{text}; {self._place}")
        if self.was_right_before or found.step.past > 1:
            text = "the scores are the model's in a short prompt, and q or k is rotated otherwise here"
            return Difference(codes.ROPE_POSITIONS, f"{text}; {self._place}")
        if self._is_right_with_plain_norms():
            text = f"a norm is on the other side of the rotation than in the model; {self._place}"
            return Difference(codes.ATTENTION_SCORES, text, excusable=True)
        if self._is_right_at_position_zero():
            text = f"q and k do not reach the scores as the model rotates them; {self._place}"
            return Difference(codes.ROPE_LAYERS, text, excusable=True)
        text = "the scores are not the model's at any scale, so a norm or the channels of q or k differ"
        return Difference(codes.ATTENTION_SCORES, f"{text}; {self._place}", excusable=True)

    def _is_right_with_plain_norms(self) -> bool:
        """Only its weights keep a norm from commuting with a rotation."""
        weights = self.comparison.reference.shape.weights
        plain = {weight.name: np.full(weight.shape, weight.neutral, np.float32) for weight in weights}
        diagnosis = replace(self, comparison=replace(self.comparison, weights=plain))
        return bool(plain) and diagnosis._replayed(self.mismatch.scenario, Style(), self.mismatch) is None

    def _is_right_at_position_zero(self) -> bool:
        scenario = self.mismatch.scenario
        if not self.comparison.file.inputs.feeder.signature.takes_positions:
            return False
        steps = tuple(replace(step, positions=0 * step.positions_on(3)) for step in scenario.steps)
        return self._replayed(replace(scenario, steps=steps), Style(), otherwise=self.mismatch) is None

    def _replayed(
        self, scenario: Scenario, style: Style, otherwise: Mismatch | None = None
    ) -> Mismatch | None:
        try:
            return replace(self.comparison, steps_compared=[]).play(scenario, style)
        except (RunError, NotRunError):  # The mismatch stands, and only its cause is then vaguer.
            return otherwise


def _other_window(own: int | None, wanted: int | None) -> Difference:
    words = (f"a window of {each:,} tokens" if each else "no window" for each in (own, wanted))
    first = min(filter(None, (own, wanted)))
    text = "the file has {}, and the model {}".format(*words) + f"; they first differ at position {first:,}"
    return Difference(codes.ATTENTION_MASK, text, setting=Setting("window", own, wanted))


def _cap_in_words(cap: float | None) -> str:
    return f"a soft cap of {cap:.5g}" if cap else "no soft cap"


def _cosines(vectors: np.ndarray, other: np.ndarray) -> np.ndarray:
    return vectors @ other / (np.linalg.norm(vectors, axis=-1) * np.linalg.norm(other)).clip(min=1e-30)
