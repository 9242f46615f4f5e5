"""A file's own longrope, for a target that needs lookups where no model says what the RoPE is."""

from contextlib import suppress

import numpy as np

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.rope import Rope
from rope_export.core.schedules import Floats, Switched, frozen
from rope_export.detect.description import describe
from rope_export.detect.sites import Detection
from rope_export.detect.tables.fitting import Fit
from rope_export.detect.tables.sampling import Sampler
from rope_export.detect.tables.survey import LONGEST_PROMPT, WINDOW, Survey, flattened
from rope_export.sources.variant import Variant


def own_longrope(found: Detection) -> list[Variant]:
    """A fit only. Whoever uses it must first compare the file with it, over the whole range."""
    for site in found.sites:
        seen = describe(found, site)
        sampler = Sampler(found.evaluator, site, found.probes)
        if not (seen.threshold and seen.frequencies and seen.axes and seen.amplitude and site.pattern.layout):
            continue
        count = LONGEST_PROMPT if seen.max_position is None else seen.max_position + 1
        # Without a fit the file keeps its Sin and Cos, which the rules of such a target then find.
        with suppress(RunError, NotRunError):
            short = Survey(sampler, cached=False).fit_at(seen.threshold)
            long = Survey(sampler).fit_at(count)
            if short and long:
                schedule = Switched(
                    frozen(short.frequencies), frozen(_refined(Survey(sampler), long, count)), seen.threshold
                )
                rope = Rope(
                    "mrope" if any(seen.axes) else "sequence",
                    schedule,
                    tuple(seen.axes),
                    site.pattern.layout,
                    seen.amplitude,
                )
                return [
                    Variant(
                        rope,
                        {"kind": "fitted", "max_position_embeddings": count},
                        source="the file's own RoPE",
                    )
                ]
    return []


def _refined(survey: Survey, found: Fit, count: int) -> Floats:
    """The fit rests on a window of far positions. The angle from position 0 measures more finely."""
    positions, phasors = flattened(survey.samples(count, WINDOW), 1)
    rest = phasors * np.exp(-1j * positions.T * found.frequencies)
    return found.frequencies + np.angle(rest.sum(axis=0)) / positions.mean()
