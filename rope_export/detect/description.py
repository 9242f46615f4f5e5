"""What the report says about each RoPE of a file, from the file alone."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.detect.sites import Detection, RopeSite
from rope_export.detect.tables.fitting import Fit, fit, theta_of
from rope_export.detect.tables.inner_positions import find_inner_positions
from rope_export.detect.tables.sampling import Sampler
from rope_export.detect.tables.survey import LONGEST_PROMPT, SHORT, Survey, flattened
from rope_export.onnx_files.interface.signature import Role
from rope_export.verdict.results import FoundRope

# Of a frequency that is read from a table in half precision.
COARSE = 2e-3


def describe(found: Detection, site: RopeSite, surveyed: int | None = None) -> FoundRope:
    """`surveyed` is how many positions to look at for an end or a change. Default: the file's own, or
    131,072.
    """
    pattern = site.pattern
    sampler = Sampler(found.evaluator, site, found.probes)
    signature = sampler.signature
    described = FoundRope(
        outputs=[rotation.name for rotation in site.rotations]
        or [str(table.value.name) for table in site.tables],
        pairing=pattern.pairing,
        head_dim=pattern.head_dim,
        rotated_channels=2 * len(pattern.read),
        prefix_tokens=pattern.has_prefix,
        layers=found.layers_of(site),
        tables_are_inputs=sampler.tables_are_inputs,
    )
    is_axial = any(info.axes[-1:] == ("axes",) for info in signature.having(Role.POSITIONS))
    if sampler.tables_are_inputs:
        return described
    # A description decides no verdict. What cannot be read is left out of it.
    with suppress(RunError):
        if site.is_skewed(found.probes):
            return replace(described, pairing="irregular")
    if not (signature.two_dimensional or is_axial):
        with suppress(RunError, NotRunError):
            described = _along_a_sequence(described, sampler, surveyed)
    if described.frequencies is None and (inner := find_inner_positions(found, site)):
        return _with(described, np.array(inner.rope.axes), inner.rope.schedule.at(1), inner.rope.amplitude)
    return described


def _along_a_sequence(described: FoundRope, sampler: Sampler, surveyed: int | None) -> FoundRope:
    signature = sampler.signature
    count = surveyed or (LONGEST_PROMPT if signature.last_position is None else signature.last_position + 1)
    if Role.POSITIONS not in sampler.roles:
        count = min(count, signature.capacity or count)
    survey = Survey(sampler)
    prompts = Survey(sampler, cached=False)
    if (short := prompts.first_fit(count)) is None:
        return described
    tolerance = float(
        np.max(
            short.uncertainty / np.abs(short.frequencies).clip(1e-30), where=short.frequencies != 0, initial=0
        )
    )
    described = _with(described, _axes(sampler, short), short.frequencies, short.amplitude, tolerance)
    steady = survey.steady_length(short, count)
    reach = count if steady == count else survey.reach(count)
    changed = prompts.fit_at(steady + 1) or survey.fit_at(steady + 1) if steady < reach else None
    switches = changed is not None and not short.agrees_with(changed.frequencies)
    return replace(
        described,
        max_position=reach - 1 if reach < count or signature.last_position is not None else None,
        threshold=steady if switches else None,
        irregular_from=steady if steady < reach and not switches else None,
    )


def _axes(sampler: Sampler, short: Fit) -> np.ndarray:
    if not any("axes" in info.axes for info in sampler.signature.having(Role.POSITIONS)):
        return short.axes
    size = sampler.signature.fitted(Size(1)).with_tokens(SHORT)
    positions = np.random.default_rng(0).permuted(np.tile(np.arange(SHORT), (3, size.batch, 1)), axis=-1)
    mixed = fit(*flattened(list(sampler.samples(Step(size, positions))), 3), sampler.allowance)
    return (mixed or short).axes


def _with(
    described: FoundRope, axes: np.ndarray, frequencies: np.ndarray, amplitude: float, tolerance: float = 0
) -> FoundRope:
    theta = theta_of(frequencies) or (theta_of(frequencies, COARSE) if tolerance > 1e-4 else None)
    return replace(
        described, axes=axes.tolist(), frequencies=frequencies.tolist(), amplitude=amplitude, theta=theta
    )
