"""Names the cause of a layer's mismatch, by finding what the reference would have to do to agree."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.scenarios import Scenario
from rope_export.detect.attention.scores import Setting
from rope_export.verdict import codes
from rope_export.verification.attention.comparison import Comparison, Mismatch, ProbeStyle, neutral_weights
from rope_export.verification.attention.fitting import best_factor
from rope_export.verification.attention.seen_keys import (
    PARALLEL,
    cosines,
    keys_seen_in_model,
    range_seen_in_file,
)
from rope_export.verification.differences import Difference

# Settings are fitted only in a step that is cheap to run many times.
MOST_FITTED_SCORES = 2**16


@dataclass(frozen=True)
class Cause:
    differences: list[Difference]
    # With these, the reference agrees with the file in this step, so that the proof can go on.
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    """Looks for the cause of one mismatch. Each `other_...` method tries one way for the file to differ."""

    comparison: Comparison
    mismatch: Mismatch
    # The soft cap that the file's nodes show.
    file_cap: float | None
    # Whether the scores were right in an earlier scenario.
    was_right_before: bool

    def cause(self) -> Cause:
        """Return the most specific cause that fits the mismatch."""
        if not self.comparison.reference.is_model:
            text = f"attention sees more than the rotation of q and k, or v is changed; {self._where}"
            # A user's own model may do more too, and its outputs can then show that for a short prompt.
            return Cause([Difference(codes.ROPE_LAYERS, text, excusable=not self.was_right_before)])
        if not np.isfinite(self.mismatch.actual).all():
            code = codes.ATTENTION_SCORES if self.mismatch.step.mask is None else codes.ATTENTION_MASK
            return Cause([Difference(code, f"attention gives NaN or infinity; {self._where}")])
        if self.mismatch.without_scores and self.mismatch.style.gain == 1:
            return Cause([self.other_range() or self._other_values() or self._other_mask()])
        if self.mismatch.step.mask is not None and self.mismatch.style.gain > 1:
            return Cause(
                [Difference(codes.ATTENTION_MASK, f"padding is not hidden from large scores; {self._where}")]
            )
        return self._other_settings() or Cause([self._other_scores()])

    @property
    def _token_index(self) -> int:
        return self.mismatch.step.past + self.mismatch.token

    @property
    def _where(self) -> str:
        return f"they first differ at token {self._token_index:,} (case: {self.mismatch.scenario.label})"

    def other_range(self) -> Difference | None:
        """Return a difference if the query sees another range of keys in the file than in the model.

        With equal scores the result is the mean of the values that the query sees, which shows the range.
        """
        mismatch = self.mismatch
        seen = keys_seen_in_model(mismatch)
        if not len(seen) or len(seen) != seen[-1] - seen[0] + 1:
            return None
        model_first = int(seen[0])
        model_last = int(seen[-1])

        file_range = range_seen_in_file(mismatch, model_first, model_last)
        if file_range is None or file_range == (model_first, model_last):
            return None
        file_first, file_last = file_range

        if file_last == model_last == self._token_index and mismatch.step.mask is None:
            file_window = file_last - file_first + 1 if file_first else None
            model_window = self.comparison.reference.shape.window
            longest_right = max((step.total for step in self.comparison.steps_compared), default=0)
            # A window that is shorter than a sequence which was right is no window.
            if file_window != model_window and _shorter(file_window, model_window) >= max(longest_right, 2):
                return _other_window(file_window, model_window)

        padding = ", with padding" if mismatch.step.mask is not None else ""
        return Difference(
            codes.ATTENTION_MASK,
            f"token {self._token_index:,} sees keys {file_first:,} to {file_last:,} in the file, "
            f"and {model_first:,} to {model_last:,} in the model{padding} ({mismatch.scenario.label})",
        )

    def _other_values(self) -> Difference | None:
        """Return a difference if the result is wrong even with one v for all tokens."""
        scenario = self.mismatch.scenario
        if any(step.skipped for step in scenario.steps):
            return None
        mismatch = self._replayed(scenario, ProbeStyle(only_mask=True, same_values=True))
        if mismatch is None:
            return None

        actual = mismatch.actual[mismatch.sample, mismatch.token]
        expected = mismatch.answer.result[mismatch.sample, mismatch.token]
        has_empty_slots = self.comparison.file.inputs.feeder.signature.cache_layout != "growing"
        if has_empty_slots and cosines(actual[None], expected)[0] > PARALLEL:
            return Difference(
                codes.ATTENTION_MASK, f"the file attends to empty slots of its cache; {self._where}"
            )
        past = mismatch.step.past
        is_first_after_prompt = mismatch.token == 0 and past > 1 and past == scenario.steps[0].total
        if is_first_after_prompt:
            return Difference(
                codes.ATTENTION_MASK, f"the cache does not return the values that went in; {self._where}"
            )
        if past + mismatch.token > 0:
            return Difference(
                codes.ROPE_LAYERS, f"v changes with its position, as if it were rotated; {self._where}"
            )
        text = "the result is wrong even for a single key, so v, the order of the heads or a sink differs"
        return Difference(codes.ATTENTION_SCORES, text)

    def _other_mask(self) -> Difference:
        if self.mismatch.step.mask is None:
            text = "the file sees other keys than the model"
        else:
            text = "the file does not heed padding as the model does"
        return Difference(codes.ATTENTION_MASK, f"{text}; {self._where}")

    def _other_settings(self) -> Cause | None:
        """Return a cause if another soft cap, another scale, or both explain the mismatch."""
        comparison = self.comparison
        step = self.mismatch.step
        shape = comparison.reference.shape
        if comparison.settings or step.size.tokens * step.total > MOST_FITTED_SCORES:
            return None

        differences = []
        settings: dict[str, Any] = {}
        if not np.isclose(self.file_cap or 0, shape.softcap or 0, rtol=comparison.score_unit):
            differences.append(_other_cap(self.file_cap, shape.softcap))
            settings["softcap"] = self.file_cap
            if shape.softcap is None:
                # This model's code takes no cap, so it cannot follow the file.
                return Cause(differences)
            if comparison.agrees_with(self.mismatch, settings):
                return Cause(differences, settings)
        if self.was_right_before:
            return None

        def error_at(factor: float) -> float:
            return comparison.squared_error_with(self.mismatch, settings | {"scaling": factor * shape.scale})

        settings["scaling"] = best_factor(error_at) * shape.scale
        if not comparison.agrees_with(self.mismatch, settings):
            return None
        differences.append(_other_scale(settings["scaling"], shape.scale))
        return Cause(differences, settings)

    def _other_scores(self) -> Difference:
        """Describe scores that no setting explains, as closely as other runs allow."""
        mismatch = self.mismatch
        if mismatch.style.gain != 1:
            size = "large" if mismatch.style.gain > 1 else "small"
            text = (
                f"the result differs where q, k and v are {size}, as with a clip, a cap or a norm's epsilon"
            )
            return Difference(codes.ATTENTION_SCORES, f"{text}; {self._where}")
        if self.was_right_before or mismatch.step.past > 1:
            text = "the scores are the model's in a short prompt, and q or k is rotated otherwise here"
            return Difference(codes.ROPE_POSITIONS, f"{text}; {self._where}")
        if self._is_right_with_plain_norms():
            text = f"a norm is on the other side of the rotation than in the model; {self._where}"
            return Difference(codes.ATTENTION_SCORES, text, excusable=True)
        if self._is_right_at_position_zero():
            text = f"q and k do not reach the scores as the model rotates them; {self._where}"
            return Difference(codes.ROPE_LAYERS, text, excusable=True)
        text = "the scores are not the model's at any scale, so a norm or the channels of q or k differ"
        return Difference(codes.ATTENTION_SCORES, f"{text}; {self._where}", excusable=True)

    def _is_right_with_plain_norms(self) -> bool:
        """Tell whether neutral weights remove the mismatch.

        Only its weights keep a norm from commuting with a rotation.
        """
        weights = neutral_weights(self.comparison.reference.shape)
        if not weights:
            return False
        diagnosis = replace(self, comparison=replace(self.comparison, weights=weights))
        return diagnosis._replayed(self.mismatch.scenario, ProbeStyle(), if_not_run=self.mismatch) is None

    def _is_right_at_position_zero(self) -> bool:
        scenario = self.mismatch.scenario
        if not self.comparison.file.inputs.feeder.signature.takes_positions:
            return False
        steps = tuple(replace(step, positions=0 * step.positions_on(3)) for step in scenario.steps)
        return self._replayed(replace(scenario, steps=steps), ProbeStyle(), if_not_run=self.mismatch) is None

    def _replayed(
        self, scenario: Scenario, style: ProbeStyle, if_not_run: Mismatch | None = None
    ) -> Mismatch | None:
        """Return the mismatch of a run that does not count towards the proof."""
        try:
            return self.comparison.trial().play(scenario, style)
        except (RunError, NotRunError):  # The mismatch stands, and only its cause is then vaguer.
            return if_not_run


def _shorter(file_window: int | None, model_window: int | None) -> int:
    return min(window for window in (file_window, model_window) if window)


def _other_window(file_window: int | None, model_window: int | None) -> Difference:
    text = (
        f"the file has {_window_in_words(file_window)}, and the model {_window_in_words(model_window)}; "
        f"they first differ at position {_shorter(file_window, model_window):,}"
    )
    return Difference(codes.ATTENTION_MASK, text, setting=Setting("window", file_window, model_window))


def _other_cap(file_cap: float | None, model_cap: float | None) -> Difference:
    text = f"the file has {_cap_in_words(file_cap)} on its scores, and the model {_cap_in_words(model_cap)}"
    setting = Setting("softcap", file_cap, model_cap)
    return Difference(codes.ATTENTION_SCORES, f"{text}; they differ from token 1", setting=setting)


def _other_scale(file_scale: float, model_scale: float) -> Difference:
    text = f"the file scales its scores by {file_scale:.5g}, and the model by {model_scale:.5g}"
    setting = Setting("scale", file_scale, model_scale)
    return Difference(
        codes.ATTENTION_SCORES, f"{text}; they differ from token 1", excusable=True, setting=setting
    )


def _window_in_words(window: int | None) -> str:
    return f"a window of {window:,} tokens" if window else "no window"


def _cap_in_words(cap: float | None) -> str:
    return f"a soft cap of {cap:.5g}" if cap else "no soft cap"
