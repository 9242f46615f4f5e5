"""Describes wrong frequencies in the model's own terms: the theta and scaling that would give them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rope_export.core.dtypes import BF16, FP16
from rope_export.core.errors import RequestError
from rope_export.core.schedules import Floats, ladder
from rope_export.detect.tables.fitting import Fit
from rope_export.sources.parameters import ORIGINAL
from rope_export.sources.spec_file import spec_variants
from rope_export.sources.variant import Variant
from rope_export.verification.rope.expectation import Expectation

Settings = Mapping[str, Any]
UNSCALED_TYPES = ("default", "axial")
# The relative error of a frequency that was computed in fp32, before it ever met a position.
SLACK = 2e-5
# Frequencies that are relatively this close come from the same settings.
SAME_SETTINGS = 1e-9
# Frequencies that are relatively this close are one and the same, on two axes.
SAME_RUNG = 1e-3
# A setting is tried rounded to each of these numbers of significant digits.
SIGNIFICANT_DIGITS = (1, 2, 3, 4, 5, 7)


def describe_frequency_difference(fitted: Fit, expected: Expectation, variant: Variant, length: int) -> str:
    """Say how the file's frequencies differ from the model's in a sequence of this length.

    An example is "the file has no scaling, and the model has linear, factor 4".
    """
    wanted = expected.frequencies(length)
    for spec in _guessed_specs(fitted, expected, variant):
        with suppress(RequestError):  # A guess at the settings need not be a valid spec.
            frequencies = spec_variants(spec)[0].rope.schedule.at(length)[expected.pairs] * expected.signs
            fits_file = fitted.agrees_with(frequencies, SLACK * np.abs(frequencies))
            if fits_file and not np.allclose(frequencies, wanted, rtol=SAME_SETTINGS, atol=0):
                file_settings = spec.get("rope_parameters", spec)
                model_settings = variant.spec.get("rope_parameters", variant.spec)
                in_file = _describe_settings(file_settings, model_settings)
                in_model = _describe_settings(model_settings, file_settings)
                return f"the file has {in_file}, and the model has {in_model}"

    for dtype in (FP16, BF16):
        if fitted.agrees_with(wanted.astype(dtype.numpy).astype(np.float64), SLACK * np.abs(wanted)):
            return f"the file's frequencies were rounded to {dtype.name}, and the model's were not"
    return _describe_worst_pair(fitted, wanted)


def _describe_worst_pair(fitted: Fit, wanted: Floats) -> str:
    """Say how many frequencies differ, and give the pair that is relatively furthest off."""
    excess = np.abs(fitted.frequencies - wanted) - fitted.uncertainty - SLACK * np.abs(wanted)
    worst = int(np.argmax(excess / np.abs(wanted).clip(1e-30)))
    count = max(int((excess > 0).sum()), 1)

    measured = abs(fitted.frequencies[worst])
    in_file = f"{measured:.6g}" if measured > fitted.uncertainty[worst] else "0"
    return (
        f"{count} of {len(wanted)} frequencies differ: pair {worst} has {in_file} in the file, "
        f"and {abs(wanted[worst]):.6g} in the model"
    )


def _guessed_specs(fitted: Fit, expected: Expectation, variant: Variant) -> Iterator[dict[str, Any]]:
    """Yield the model's spec, with the settings changed that exporters get wrong. The simplest come first."""
    if len(fitted.frequencies) != variant.rope.layout.pairs or not fitted.frequencies.all():
        return
    rungs = _ladder_rungs(fitted, expected, variant)
    if len(rungs) < 2:
        return
    thetas = _guessed_thetas(rungs)

    spec = variant.spec
    if spec["kind"] != "transformers":
        key = "base" if spec["kind"] == "dinov3" else "theta"
        for theta in thetas:
            yield {name: value for name, value in spec.items() if name != "periods"} | {key: theta}
        return

    for theta in dict.fromkeys([spec["rope_parameters"]["rope_theta"], *thetas]):
        factors = _roundings(ladder(theta, len(rungs))[-1] / rungs[-1])
        for parameters in _guessed_scalings(variant, factors):
            yield spec | {"rope_parameters": parameters | {"rope_theta": theta}}


def _ladder_rungs(fitted: Fit, expected: Expectation, variant: Variant) -> Floats:
    """Return the file's frequencies as one ladder, from fast to slow. Axes that share a rung give it once."""
    rope = variant.rope
    rungs = np.abs(fitted.frequencies)[np.argsort(expected.pairs)]
    if rope.two_dimensional:
        rungs = np.sort(rungs)[::-1]
        if rope.kind == "grid":
            rungs = rungs[::2]
    if rope.kind == "axial" and np.isclose(rungs[0], rungs[1], rtol=SAME_RUNG):
        rungs = rungs[::2]
    return rungs


def _guessed_thetas(rungs: Floats) -> list[float]:
    # Fast pairs keep their theta under every scaling. A ladder's ends give it more exactly.
    last_rung = len(rungs) - 1
    fast_rung = max(len(rungs) // 8, 1)
    thetas = []
    for rung in (last_rung, fast_rung):
        thetas += _roundings((rungs[0] / rungs[rung]) ** (len(rungs) / rung))
    return thetas


def _guessed_scalings(variant: Variant, factors: list[float]) -> Iterator[dict[str, Any]]:
    """Yield `rope_parameters`: with no scaling, the model's, the model's with one change, and linear."""
    parameters = variant.spec["rope_parameters"]
    kept = {key: parameters[key] for key in ("partial_rotary_factor", "mrope_section") if key in parameters}
    yield kept | {"rope_type": "axial" if variant.rope.two_dimensional else "default"}

    yield parameters
    if "factor" in parameters:
        for factor in factors:
            yield parameters | {"factor": factor}
    if "truncate" in parameters:
        yield parameters | {"truncate": not parameters["truncate"]}
    if ORIGINAL in parameters:
        yield parameters | {ORIGINAL: variant.spec.get("max_position_embeddings")}

    for factor in factors:
        yield kept | {"rope_type": "linear", "factor": factor}


def _roundings(value: float) -> list[float]:
    """Return the value rounded to ever more digits.

    People choose round numbers, so the roundest that fits is the one to name.
    """
    if not np.isfinite(value):
        return []
    rounded = [float(f"{value:.{digits}g}") for digits in SIGNIFICANT_DIGITS]
    return list(dict.fromkeys(rounded))


def _describe_settings(settings: Settings, other: Settings) -> str:
    """Name those of the settings that `other` does not share."""
    phrases = []
    for key, name in (("rope_theta", "theta"), ("theta", "theta"), ("base", "base")):
        if key in settings and settings[key] != other.get(key):
            phrases.append(f"{name} {settings[key]:,.10g}")

    rope_type = settings.get("rope_type")
    if rope_type != other.get("rope_type") or settings.get("factor") != other.get("factor"):
        phrases.append(_describe_scaling(settings))
    else:
        for key in ("truncate", ORIGINAL):
            if settings.get(key) != other.get(key):
                phrases.append(f"{rope_type} with {key} = {str(settings[key]).lower()}")
    return " and ".join(phrases) or "other settings"


def describe_rope(settings: Settings) -> str:
    """Name the theta and the scaling of `rope_parameters`, such as "theta 10,000 and yarn, factor 4"."""
    return _describe_settings(settings, other={})


def _describe_scaling(settings: Settings) -> str:
    rope_type = settings.get("rope_type")
    if rope_type in UNSCALED_TYPES:
        return "no scaling"
    if "factor" in settings:
        return f"{rope_type}, factor {settings['factor']:g}"
    return str(rope_type)
