"""Inputs on which a file's inner values are watched."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.cutting import whole_session

# Small, and different on every axis. The later ones are for models that need even sides, or more patches.
LENGTHS = (Size(11), Size(7, batch=2), Size(16), Size(32, batch=2))
GRIDS = (Size(77, (7, 11)), Size(15, (3, 5), 2), Size(24, (4, 6)), Size(32, (8, 4), 2), Size(384, (16, 24)))
PAST = 2


def probe_step(feeder: Feeder, size: Size, first_position: int = 3) -> Step:
    """Each row and each axis starts elsewhere, so that a table which serves only one of them shows."""
    signature = feeder.signature
    size = signature.fitted(size)
    past = 0 if not signature.decodes else signature.fixed("past") if signature.needs_full_past else PAST
    positions = np.indices((3, size.batch, size.tokens)).sum(axis=0) + first_position
    if signature.last_position is not None:
        positions %= signature.last_position + 1
    # Some attention operators take several tokens after a past only at a batch of 1.
    return Step(size, positions, 0 if size.batch > 1 and signature.attends_by_length else past or 0)


def probe_sizes(feeder: Feeder) -> list[Size]:
    signature = feeder.signature
    sizes = dict.fromkeys(map(signature.fitted, GRIDS if signature.two_dimensional else LENGTHS))
    first, *others = sizes
    last = signature.last_position
    return [first, *(size for size in others if last is None or size.longest_side <= last + 1)]


def candidate_feeds(feeder: Feeder) -> Iterator[Arrays]:
    for size in probe_sizes(feeder):
        with suppress(RequestError):  # a user's function gives no inputs there
            yield feeder.feeds(probe_step(feeder, size))


def probe_feeds(source: OpenModel, feeder: Feeder) -> list[Arrays]:
    """For two sizes at which the file runs, or one. Raises RunError if it runs at none."""
    session, found, errors = whole_session(source), [], []
    for feeds in candidate_feeds(feeder):
        try:
            session.run(feeds)
        except RunError as error:
            errors.append(error)
            continue
        found.append(feeds)
        if len(found) == 2:
            break
    if not found:
        raise errors[0] if errors else RunError("There are no inputs for any of the sizes that were tried.")
    return found
