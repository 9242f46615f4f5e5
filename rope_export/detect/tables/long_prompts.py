"""Gives the phasors of a very long prompt, without holding its tables whole."""

import math
from collections.abc import Sequence

import numpy as np

from rope_export.core.errors import RunError
from rope_export.detect.rotations.patterns import Pattern
from rope_export.detect.tables.table import Table
from rope_export.runtimes.weightless.blocks import Blocks
from rope_export.runtimes.weightless.evaluator import Evaluation

# The tables of a step with more tokens than this are computed in blocks of BLOCK_TOKENS.
MOST_TOKENS_AT_ONCE = 2**16
BLOCK_TOKENS = 2**13


def phasors_in_blocks(pattern: Pattern, tables: Sequence[Table], evaluation: Evaluation) -> np.ndarray | None:
    """Return the phasors, `[1, tokens, pairs]`, or None if the tables are to be computed whole.

    That is so for a short step, for tables that have anything but a row for each token, and for a pair whose
    channels turn by different angles.
    """
    size = evaluation.step.size
    if size.tokens <= MOST_TOKENS_AT_ONCE or size.batch > 1 or any(table.lookup for table in tables):
        return None
    try:
        return _joined_blocks(pattern, tables, evaluation)
    except RunError:  # Computing the tables whole meets the same error, unless it came from their shapes.
        return None


def _joined_blocks(pattern: Pattern, tables: Sequence[Table], evaluation: Evaluation) -> np.ndarray | None:
    tokens = evaluation.step.size.tokens
    token_axes = {}
    for table, form in zip(tables, pattern.forms, strict=True):
        shape = table.shape(evaluation)
        long_axes = [axis for axis in form.order or range(len(shape)) if shape[axis] > 1]
        if math.prod(shape) != tokens * form.width or shape[long_axes[0]] != tokens:
            return None
        token_axes[table] = long_axes[0]

    blocks = Blocks(evaluation)
    phasors = np.empty((1, tokens, len(pattern.read)), np.complex64)
    for start in range(0, tokens, BLOCK_TOKENS):
        block = slice(start, start + BLOCK_TOKENS)
        arrays = [blocks.of(table.value, token_axes[table], block) for table in tables]
        first, second = pattern.phasors(arrays, batch=1)
        if second is not None or first.shape != phasors[:, block].shape:
            return None
        phasors[:, block] = first
    return phasors
