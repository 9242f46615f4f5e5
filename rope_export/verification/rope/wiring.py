"""Whether the rotations of a layer reach what they must: every head of q and k, each token, and the cache."""

from collections.abc import Hashable, Iterator

import numpy as np
import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.errors import RunError
from rope_export.detect.attention import Attention, Operand
from rope_export.detect.routes import UNKNOWN, RouteFinder, Routes
from rope_export.detect.sites import Detection
from rope_export.detect.terms import NotRopeError
from rope_export.verification.rope.differences import Difference

Fault = tuple[codes.Code, str]
NOT_FOLLOWED = "q and k could not be followed from their projections to the scores"
MIXED_POSITIONS = (
    "the heads of one token of {name} get different positions, as after a Reshape for a Transpose"
)


class Wiring:
    def __init__(self, found: Detection) -> None:
        rotations = [each for site in found.sites for each in site.rotations]
        self._finders = [RouteFinder(probe, rotations) for probe in found.probes]
        self._faults: dict[Hashable, list[Fault]] = {}

    def differences(self, attention: Attention) -> Iterator[Difference]:
        if any(each.unrotated or not each.rotations for each in (attention.q, attention.k)):
            return
        faults = [*_cache_faults(attention)]
        if all(each.region for each in attention.q.rotations | attention.k.rotations):
            try:
                faults += self._route_faults(attention)
            except (RunError, NotRopeError) as error:
                faults.append((codes.ROPE_UNREADABLE, f"{NOT_FOLLOWED}. {str(error).rstrip('.')}"))
        yield from (Difference(code, text, node=attention.node) for code, text in dict.fromkeys(faults))

    def _route_faults(self, attention: Attention) -> list[Fault]:
        finder = next((each for each in self._finders if each.evaluation.runs(attention.node)), None)
        if finder is None:
            return [(codes.ROPE_UNREADABLE, "its attention is in a branch that no probe takes")]
        if not attention.products:
            return [(codes.ROPE_UNREADABLE, f"{NOT_FOLLOWED}, since their product has an unknown form")]
        values: list[ir.Value] = [each.value for pair in attention.products for each in pair]
        if (form := finder.form([*values, *attention.values])) not in self._faults:
            pairs = [(_follow(finder, q), _follow(finder, k)) for q, k in attention.products]
            self._faults[form] = list(_score_faults(pairs))
            if any(finder.follow(value, -1).rotated.any() for value in attention.values):
                self._faults[form].append((codes.ROPE_LAYERS, "the file rotates v too"))
        return self._faults[form]


def _follow(finder: RouteFinder, operand: Operand) -> Routes:
    return finder.follow(operand.value, operand.channel_axis)


def _cache_faults(attention: Attention) -> Iterator[Fault]:
    """A key is rotated once: on its way into the cache, or each time on its way out."""
    presents, rotates_past = attention.presents, attention.k.rotates_past
    # The rotated part of the keys may have a cache of its own.
    is_rotated = any(each.rotations and not each.unrotated for each in presents)
    if any(each.twice for each in presents) or (is_rotated and rotates_past):
        yield codes.ROPE_LAYERS, "the keys in the cache are rotated more than once"
    elif presents and not is_rotated and not rotates_past:
        if doubt := next((each.doubt for each in presents if each.doubt), None):
            yield codes.ROPE_UNREADABLE, doubt
        else:
            yield codes.ROPE_LAYERS, "the keys go into the cache unrotated, and are never rotated after"


def _score_faults(pairs: list[tuple[Routes, Routes]]) -> Iterator[Fault]:
    """The scores may be a sum of products, of which only some have rotated channels."""
    for name, other, side in zip("qk", "kq", zip(*pairs, strict=True), strict=True):
        if not any(each.rotated.any() for each in side) and any(each.is_known.any() for each in side):
            yield codes.ROPE_LAYERS, f"the file rotates only {other}, and the model both"
        for routes in side:
            yield from _side_faults(name, routes)
    for pair in pairs:
        q, k = (each.rotated[each.is_known].mean(axis=1).max(initial=0) for each in pair)
        if q and k and q != k:
            yield (
                codes.ROPE_LAYERS,
                f"the file rotates {q:.0%} of the channels of q, and {k:.0%} of those of k",
            )


def _side_faults(name: str, routes: Routes) -> Iterator[Fault]:
    counts, widths = routes.rotated.sum(axis=1), routes.width.max(axis=1)
    # The tokens of a prefix pass in all their heads.
    passed = routes.token[routes.is_known & (counts == 0)]
    if np.isin(passed, routes.token[routes.rotated]).any():
        yield codes.ROPE_LAYERS, f"the file rotates only some heads of {name}"
    if (counts % widths.clip(1)).any():
        yield codes.ROPE_PAIRING, f"only some of the rotated channels of {name} reach attention"
    placed = (routes.token != UNKNOWN) & (routes.table_row != UNKNOWN)
    tokens = np.unique(np.stack([routes.token[placed], routes.table_row[placed]]), axis=1)[0]
    if len(tokens) > len(np.unique(tokens)):
        yield codes.ROPE_POSITIONS, MIXED_POSITIONS.format(name=name)
