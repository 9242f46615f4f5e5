"""Measures a file's own longrope: one set of frequencies up to a threshold, and another past it.

It serves a target that needs lookup tables in place of Sin and Cos, where no model says what the RoPE is.
"""

from contextlib import suppress

import numpy as np

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.rope import Rope
from rope_export.core.schedules import Floats, Switched, frozen
from rope_export.detect.description import describe
from rope_export.detect.sites import Detection, RopeSite
from rope_export.detect.tables.fitting import Fit
from rope_export.detect.tables.sampling import Sampler
from rope_export.detect.tables.survey import LONGEST_PROMPT, WINDOW, Survey, flattened
from rope_export.sources.variant import Variant


def own_longrope(found: Detection) -> list[Variant]:
    """Return a list of the first longrope that fits one of the file's sites, or an empty list.

    It is only a fit. Whoever uses it must first compare the file with it, over the whole range.
    """
    for site in found.sites:
        if variant := _fit_longrope(found, site):
            return [variant]
    return []


def _fit_longrope(detection: Detection, site: RopeSite) -> Variant | None:
    described = describe(detection, site)
    sampler = Sampler(detection.evaluator, site, detection.probes)
    layout = site.pattern.layout
    if not (
        described.threshold and described.frequencies and described.axes and described.amplitude and layout
    ):
        return None
    count = LONGEST_PROMPT if described.max_position is None else described.max_position + 1

    # Without a fit the file keeps its Sin and Cos, which the rules of such a target then find.
    with suppress(RunError, NotRunError):
        short_fit = Survey(sampler, cached=False).fit_at(described.threshold)
        long_fit = Survey(sampler).fit_at(count)
        if short_fit and long_fit:
            long_frequencies = _refined_frequencies(Survey(sampler), long_fit, count)
            schedule = Switched(frozen(short_fit.frequencies), frozen(long_frequencies), described.threshold)
            rope = Rope(
                "mrope" if any(described.axes) else "sequence",
                schedule,
                tuple(described.axes),
                layout,
                described.amplitude,
            )
            spec = {"kind": "fitted", "max_position_embeddings": count}
            return Variant(rope, spec, source="the file's own RoPE", context=count)
    return None


def _refined_frequencies(survey: Survey, fitted: Fit, count: int) -> Floats:
    """Return the fit's frequencies, corrected by the angle that they leave over at far positions.

    The fit rests on a window of far positions. The angle from position 0 measures more finely.
    """
    positions, phasors = flattened(survey.samples(count, WINDOW), 1)
    residuals = phasors * np.exp(-1j * positions.T * fitted.frequencies)
    return fitted.frequencies + np.angle(residuals.sum(axis=0)) / positions.mean()
