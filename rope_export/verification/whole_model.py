"""Judges a whole model's outputs against the spread that rounding alone gives them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.dtypes import FP16, roundoff
from rope_export.core.findings import Finding, finding
from rope_export.core.margins import Margin, shares, worst_element
from rope_export.core.results import CaseResult, Report, Subject
from rope_export.onnx_files.reading import compute_type
from rope_export.runtimes.providers import Provider

# Two runs differ by the noise of both, and one draw of noise may be a small one.
NOISE_MULTIPLE = 6
# From here on a value is taken for a mask's fill, which must not widen the budget of the others.
SENTINEL = 1e4


def arithmetic_unit(model: ir.Model, provider: Provider) -> float:
    return FP16.roundoff if provider.fp16_only else roundoff(compute_type(model).numpy())


@dataclass(frozen=True)
class Expected:
    """One output, and how far a right graph may be from it."""

    values: np.ndarray
    noise: float
    # `[batch, tokens]`: which tokens count, if not all.
    counted: np.ndarray | None = None

    @classmethod
    def of(cls, clean: np.ndarray, noisy: np.ndarray, counted: np.ndarray | None = None) -> "Expected":
        counted = (
            counted if counted is not None and counted.shape == clean.shape[:2] and clean.ndim > 2 else None
        )
        return cls(clean, float(_difference(noisy, clean, counted).max(initial=0)), counted)

    def margin(self, against: str, name: str, actual: np.ndarray, unit: float) -> Margin:
        if actual.shape != self.values.shape:
            where = f"{name}, whose shape is {list(actual.shape)} and not {list(self.values.shape)},"
            return Margin(against, np.inf, 0.0, np.inf, where)
        errors = _difference(actual, self.values, self.counted)
        if not errors.size:
            return Margin(against, share=0.0, where=name)
        budgets = np.zeros((), np.float32)
        if actual.dtype.kind not in "iub":
            sizes = np.nan_to_num(np.abs(self.values.astype(np.float32)), posinf=0)
            sizes = np.maximum(sizes, sizes.max(initial=0, where=sizes < SENTINEL))
            budgets = NOISE_MULTIPLE * self.noise + 4 * max(unit, roundoff(actual.dtype)) * sizes
        budgets = np.broadcast_to(np.where(np.isfinite(budgets), budgets, 0), errors.shape)
        errors, budgets = np.atleast_1d(errors, budgets)
        return worst_element(against, name, errors, budgets, shares(errors, budgets))


def _difference(actual: np.ndarray, expected: np.ndarray, counted: np.ndarray | None) -> np.ndarray:
    """NaN is infinitely wrong."""
    wide = np.float64 if actual.dtype.kind in "iu" else np.float32
    with np.errstate(invalid="ignore"):
        errors = np.asarray(np.abs(actual.astype(wide) - expected.astype(wide)))
    errors[actual == expected] = 0
    errors[np.isnan(errors)] = np.inf
    if counted is not None:
        errors[~counted] = 0
    return errors


class Ledger:
    """Cases come in ascending order, so the first finding of each kind is the smallest size that fails."""

    def __init__(self, subject: Subject, report: Report) -> None:
        self._subject, self._report, self._told = subject, report, set[str]()

    def not_run(self, size: object, reason: str) -> None:
        self._report.cases.append(CaseResult(self._subject, str(size), "not_run", reason=reason))

    def ran(self, size: object, reason: str) -> None:
        self._report.cases.append(CaseResult(self._subject, str(size), "passed", reason=reason))

    def failed(self, size: object, found: Finding, margins: tuple[Margin, ...] = ()) -> None:
        self._report.cases.append(CaseResult(self._subject, str(size), "failed", margins, found.message))
        if found.code not in self._told:
            self._told.add(found.code)
            self._report.add_finding(self._subject, found)

    def compared(self, size: object, margins: Mapping[str, Margin], remedy: str | None = None) -> None:
        worst = max(margins.values(), key=lambda margin: margin.share)
        if worst.passed:
            self._report.cases.append(CaseResult(self._subject, str(size), "passed", (worst,)))
            return
        smallest = "The smallest size that fails is" if codes.MISMATCH.name not in self._told else "At"
        self.failed(size, finding(codes.MISMATCH, f"{smallest} {size}: {worst}.", remedy=remedy), (worst,))
