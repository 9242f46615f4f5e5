"""What a caller keeps between a decoder's steps: each present, made ready to be the next past."""

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.scenarios import Step
from rope_export.onnx_files.interface.signature import CacheEntry, Signature


class Cache:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        # By the past's name, without the padding of a fixed size.
        self.tensors: Arrays = {}

    def update(self, step: Step, outputs: Arrays) -> None:
        """Keep the presents among the outputs of `step`."""
        for entry in self._signature.cache:
            # Later steps may return a placeholder for cross-attention's keys and values.
            if entry.past and entry.present and not (entry.is_cross and step.past):
                self.tensors[entry.past] = self._unpadded(entry, step, outputs[entry.present])

    def _unpadded(self, entry: CacheEntry, step: Step, present: np.ndarray) -> np.ndarray:
        """Return the entry's tensor for all the tokens so far, without empty slots."""
        assert entry.past is not None
        layout = self._signature.cache_layout
        if entry.axis is None or entry.axis >= present.ndim:
            return present
        if entry.only_new:
            before = self.tensors.get(entry.past) if step.past else None
            return present if before is None else np.concatenate([before, present], entry.axis)
        if layout == "growing":
            return present
        if layout == "written in place":
            return along(present, entry.axis, slice(step.total))
        return along(present, entry.axis, slice(-step.total, None))


def along(array: np.ndarray, axis: int, part: slice) -> np.ndarray:
    """Slice one axis of an array."""
    earlier_axes = (slice(None),) * (axis % array.ndim)
    return array[(*earlier_axes, part)]


def padded(array: np.ndarray, axis: int, length: int, on_left: bool) -> np.ndarray:
    """Pad an axis to `length` with zeros, or cut it to its last `length` entries."""
    missing = length - array.shape[axis]
    if missing <= 0:
        return along(array, axis, slice(-missing, None))
    widths = [(0, 0)] * array.ndim
    widths[axis] = (missing, 0) if on_left else (0, missing)
    return np.pad(array, widths)
