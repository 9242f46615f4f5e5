"""Describes each RoPE of a file for the report, from the file alone."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.detect.sites import Detection, RopeSite
from rope_export.detect.tables.fitting import FINE, Fit, fit, theta_of
from rope_export.detect.tables.grid_frequencies import fit_on_grids
from rope_export.detect.tables.inner_positions import find_inner_positions
from rope_export.detect.tables.sampling import Sampler
from rope_export.detect.tables.survey import LONGEST_PROMPT, SHORT, Survey, flattened
from rope_export.onnx_files.interface.signature import Role
from rope_export.verdict.results import FoundRope

# The relative error of a frequency that is read from a table in half precision.
COARSE = 2e-3


def describe(detection: Detection, site: RopeSite, surveyed: int | None = None) -> FoundRope:
    """Return what can be read about one RoPE: its pairing, its frequencies and its range.

    Args:
        detection: What was detected in the file.
        site: One of its sites.
        surveyed: How many positions to search for an end or a change. The default is the file's own
            number, or else 131,072.
    """
    pattern = site.pattern
    sampler = Sampler(detection.evaluator, site, detection.probes)
    signature = sampler.signature
    if site.rotations:
        outputs = [rotation.name for rotation in site.rotations]
    else:
        outputs = [str(table.value.name) for table in site.tables]
    described = FoundRope(
        outputs=outputs,
        pairing=pattern.pairing,
        head_dim=pattern.head_dim,
        rotated_channels=2 * len(pattern.read),
        prefix_tokens=pattern.has_prefix,
        layers=detection.layers_of(site),
        tables_are_inputs=sampler.tables_are_inputs,
    )
    is_axial = any(info.axes[-1:] == ("axes",) for info in signature.having(Role.POSITIONS))
    if sampler.tables_are_inputs:
        return described

    # A description decides no verdict. What cannot be read is left out of it.
    with suppress(RunError):
        if site.is_skewed(detection.probes):
            return replace(described, pairing="irregular")
    if not (signature.two_dimensional or is_axial):
        with suppress(RunError, NotRunError):
            described = _along_a_sequence(described, sampler, surveyed)
    if described.frequencies is not None:
        return described

    inner = find_inner_positions(detection, site)
    if inner:
        rope = inner.rope
        return _with_frequencies(described, np.array(rope.axes), rope.schedule.at(1), rope.amplitude)
    if signature.two_dimensional:
        with suppress(RunError, NotRunError):
            if fitted := fit_on_grids(sampler):
                tolerance = _relative_uncertainty(fitted)
                return _with_frequencies(
                    described, fitted.axes, fitted.frequencies, fitted.amplitude, tolerance
                )
    return described


def _along_a_sequence(described: FoundRope, sampler: Sampler, surveyed: int | None) -> FoundRope:
    """Add the frequencies of short sequences to the description, and where they change or end."""
    count = surveyed or _default_count(sampler)
    if Role.POSITIONS not in sampler.roles:
        count = min(count, sampler.signature.capacity or count)
    cached_steps = Survey(sampler)
    prompts = Survey(sampler, cached=False)
    short = prompts.first_fit(count)
    if short is None:
        return described

    tolerance = _relative_uncertainty(short)
    described = _with_frequencies(
        described, _axes(sampler, short), short.frequencies, short.amplitude, tolerance
    )

    if count > sampler.longest_sequence:
        return described

    steady = cached_steps.steady_length(short, count)
    reach = count if steady == count else cached_steps.reach(count)
    has_end = reach < count or sampler.signature.last_position is not None
    described = replace(described, max_position=reach - 1 if has_end else None)
    if steady >= reach:
        return described

    # The tables go on past the first frequencies, with other fixed ones or with none.
    later = prompts.fit_at(steady + 1) or cached_steps.fit_at(steady + 1)
    if later is not None and not short.agrees_with(later.frequencies):
        return replace(described, threshold=steady)
    return replace(described, irregular_from=steady)


def _default_count(sampler: Sampler) -> int:
    last_position = sampler.signature.last_position
    return LONGEST_PROMPT if last_position is None else last_position + 1


def _relative_uncertainty(fitted: Fit) -> float:
    """Return the largest relative uncertainty of any frequency but 0."""
    relative = fitted.uncertainty / np.abs(fitted.frequencies).clip(1e-30)
    return float(np.max(relative, where=fitted.frequencies != 0, initial=0))


def _axes(sampler: Sampler, short: Fit) -> np.ndarray:
    """Return the axis of each pair. Where the positions have several, each is shuffled to tell them apart."""
    if not any("axes" in info.axes for info in sampler.signature.having(Role.POSITIONS)):
        return short.axes
    size = sampler.signature.fitted(Size(1)).with_tokens(SHORT)
    positions = np.random.default_rng(0).permuted(np.tile(np.arange(SHORT), (3, size.batch, 1)), axis=-1)
    samples = list(sampler.samples(Step(size, positions)))
    coordinates, phasors = flattened(samples, 3)
    shuffled = fit(coordinates, phasors, sampler.allowance)
    return (shuffled or short).axes


def _with_frequencies(
    described: FoundRope, axes: np.ndarray, frequencies: np.ndarray, amplitude: float, tolerance: float = 0
) -> FoundRope:
    theta = theta_of(frequencies)
    if theta is None and tolerance > FINE:
        theta = theta_of(frequencies, COARSE)
    return replace(
        described, axes=axes.tolist(), frequencies=frequencies.tolist(), amplitude=amplitude, theta=theta
    )
