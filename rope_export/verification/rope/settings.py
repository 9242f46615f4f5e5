"""Frequencies in the model's own terms: which theta and scaling would give them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rope_export.core.dtypes import BF16, FP16
from rope_export.core.errors import RequestError
from rope_export.core.schedules import ladder
from rope_export.detect.tables.fitting import Fit
from rope_export.sources.parameters import ORIGINAL
from rope_export.sources.spec_file import spec_variants
from rope_export.sources.variant import Variant
from rope_export.verification.rope.expectation import Expectation

Settings = Mapping[str, Any]
PLAIN = ("default", "axial")
# Of a frequency that was computed in fp32, before it ever met a position.
SLACK = 2e-5


def told_apart(found: Fit, expected: Expectation, variant: Variant, length: int) -> str:
    """Such as "the file has no scaling, and the model has linear, factor 4"."""
    wanted = expected.frequencies(length)
    for spec in _other_specs(found, expected, variant):
        with suppress(RequestError):  # A guess at the settings need not be a valid spec.
            frequencies = spec_variants(spec)[0].rope.schedule.at(length)[expected.pairs] * expected.signs
            if found.agrees_with(frequencies, SLACK * np.abs(frequencies)) and not np.allclose(
                frequencies, wanted, 1e-9, 0
            ):
                ours, theirs = (each.get("rope_parameters", each) for each in (spec, variant.spec))
                return f"the file has {_words(ours, theirs)}, and the model has {_words(theirs, ours)}"
    for dtype in (FP16, BF16):
        if found.agrees_with(wanted.astype(dtype.numpy).astype(np.float64), SLACK * np.abs(wanted)):
            return f"the file's frequencies were rounded to {dtype.name}, and the model's were not"
    excess = np.abs(found.frequencies - wanted) - found.uncertainty - SLACK * np.abs(wanted)
    worst = int(np.argmax(excess / np.abs(wanted).clip(1e-30)))
    count = max(int((excess > 0).sum()), 1)
    ours, theirs = (
        f"{abs(array[worst]):.6g}" if abs(array[worst]) > found.uncertainty[worst] or array is wanted else "0"
        for array in (found.frequencies, wanted)
    )
    return (
        f"{count} of {len(wanted)} frequencies differ: pair {worst} has {ours} in the file, "
        f"and {theirs} in the model"
    )


def _other_specs(found: Fit, expected: Expectation, variant: Variant) -> Iterator[dict[str, Any]]:
    """The model's own, with the settings changed that exporters get wrong. The simplest come first."""
    spec = variant.spec
    count = variant.rope.layout.pairs
    if len(found.frequencies) != count or not found.frequencies.all():
        return
    frequencies = np.abs(found.frequencies)[np.argsort(expected.pairs)]
    rungs = (
        np.sort(frequencies)[::-1][:: 2 if variant.rope.kind == "grid" else 1]
        if variant.rope.two_dimensional
        else frequencies
    )
    if variant.rope.kind == "axial" and np.isclose(rungs[0], rungs[1], 1e-3):
        rungs = rungs[::2]
    if len(rungs) < 2:
        return
    # Fast pairs keep their theta under every scaling. A ladder's ends give it more exactly.
    estimates = [
        (rungs[0] / rungs[at]) ** (len(rungs) / at) for at in (len(rungs) - 1, max(len(rungs) // 8, 1))
    ]
    thetas = [theta for estimate in estimates for theta in _roundings(estimate)]
    if spec["kind"] != "transformers":
        key = "base" if spec["kind"] == "dinov3" else "theta"
        yield from (spec | {key: theta} for theta in thetas)
        return
    own = spec["rope_parameters"]
    shared = {key: own[key] for key in ("partial_rotary_factor", "mrope_section") if key in own}
    for theta in dict.fromkeys([own["rope_theta"], *thetas]):
        factors = _roundings(ladder(theta, len(rungs))[-1] / rungs[-1])
        changes: list[dict[str, Any]] = [{}, *({"factor": factor} for factor in factors if "factor" in own)]
        if "truncate" in own:
            changes.append({"truncate": not own["truncate"]})
        if ORIGINAL in own:
            changes.append({ORIGINAL: spec.get("max_position_embeddings")})
        plain: list[dict[str, Any]] = [{"rope_type": "axial" if variant.rope.two_dimensional else "default"}]
        plain += [{"rope_type": "linear", "factor": factor} for factor in factors]
        for parameters in (
            *(shared | each for each in plain[:1]),
            *(own | change for change in changes),
            *(shared | each for each in plain[1:]),
        ):
            yield spec | {"rope_parameters": parameters | {"rope_theta": theta}}


def _roundings(value: float) -> list[float]:
    """People choose round numbers, so the roundest that fits is the one to name."""
    return (
        list(dict.fromkeys(float(f"{value:.{digits}g}") for digits in (1, 2, 3, 4, 5, 7)))
        if np.isfinite(value)
        else []
    )


def _words(own: Settings, other: Settings) -> str:
    """Those of its settings that the other does not share."""
    words = [
        f"{name} {own[key]:,.10g}"
        for key, name in (("rope_theta", "theta"), ("theta", "theta"), ("base", "base"))
        if key in own and own[key] != other.get(key)
    ]
    kind = own.get("rope_type")
    if kind != other.get("rope_type") or own.get("factor") != other.get("factor"):
        words.append(
            "no scaling"
            if kind in PLAIN
            else f"{kind}, factor {own['factor']:g}"
            if "factor" in own
            else str(kind)
        )
    else:
        words += [
            f"{kind} with {key} = {str(own[key]).lower()}"
            for key in ("truncate", ORIGINAL)
            if own.get(key) != other.get(key)
        ]
    return " and ".join(words) or "other settings"
