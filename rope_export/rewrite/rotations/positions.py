"""Each token's position, and an image's grid, built anew from a file's inputs."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from rope_export.core.rope import Rope
from rope_export.detect.tables.sampling import COUNTERS
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature, TensorInfo


class CannotMendError(Exception):
    """The message completes "It was left alone because ..."."""


class Positions:
    """Its nodes go to the start of the graph, where every layer can read them. All values are int64."""

    def __init__(self, model: ir.Model, signature: Signature) -> None:
        self.editor = Editor(model.graph[0])
        self._signature = signature
        self._values = {value.name: value for value in model.graph.inputs}

    def for_rope(self, rope: Rope) -> ir.Value:
        """In the shape of `export`'s position_ids."""
        op = self.editor.op
        given = self._first(Role.POSITIONS)
        if rope.axis_count > 1 and not (given and "axes" in given.axes):
            raise CannotMendError(f"the file has no input for positions on {rope.axis_count} axes")
        if given is None and self._counts_real_tokens:
            assert self._mask is not None
            # Padding gets position 0, since a lookup has no row for -1.
            counts = op("Max", op("Sub", op("CumSum", self._integers(self._mask), 1), 1), 0)
            return op("Slice", counts, op("Neg", self._tokens), [np.iinfo(np.int64).max], [1])
        if given is None:
            return op("Add", self._offset, op("Unsqueeze", self.count_to(self._tokens), [0]))
        ids = self._integers(given)
        axes = given.axes
        if rope.kind == "axial":
            return op("Reshape", ids, [-1, 2])
        if "axes" in axes and rope.axis_count == 1:
            return op("Gather", ids, 0, axis=axes.index("axes"))
        return ids if "batch" in axes else op("Unsqueeze", ids, [len(axes) - 1])

    def count_to(self, length: ir.Value) -> ir.Value:
        return self.editor.op("Range", 0, self.editor.op("Squeeze", length), 1)

    @cached_property
    def grid(self) -> ir.Value:
        if given := self._first(Role.GRID):
            return self.editor.op("Reshape", self._integers(given), [2])
        if not (image := self._first(Role.PIXELS)):
            raise CannotMendError("the file takes neither an image nor a grid")
        sides = self.editor.op("Gather", self.editor.op("Shape", self._values[image.name]), [2, 3])
        return self.editor.op("Div", sides, self._signature.patch_size)

    @cached_property
    def lengths(self) -> tuple[ir.Value, ir.Value]:
        """As GroupQueryAttention takes them: each row's last index, and the longest length."""
        op = self.editor.op
        totals = self._real_tokens if self._mask else op("Add", self._offset, self._tokens)
        totals = op("Expand", op("Reshape", totals, [-1]), self._length("batch"))
        longest = (
            self.editor.length(self._values[self._mask.name], 1) if self._mask else op("Gather", totals, [0])
        )
        return op("Cast", op("Sub", totals, 1), to=ir.DataType.INT32), op(
            "Cast", op("Squeeze", longest), to=ir.DataType.INT32
        )

    @cached_property
    def _offset(self) -> ir.Value:
        """`[batch or 1, 1]`: the tokens that came before."""
        op = self.editor.op
        signature = self._signature
        if given := self._first(Role.CACHE_POSITIONS):
            return op("Gather", op("Reshape", self._integers(given), [1, -1]), [0], axis=1)
        for role, surplus in ((Role.PAST_LENGTH, None), (Role.TOTAL_LENGTH, 0), (Role.LAST_INDEX, -1)):
            if given := self._first(role):
                count = op("Reshape", self._integers(given), [-1, 1])
                return count if surplus is None else op("Sub", count, op("Add", self._tokens, surplus))
        if not signature.decodes:
            return self.editor.constant(np.zeros((1, 1), np.int64))
        if signature.cache_layout == "growing":
            total = self._mask and self.editor.length(self._values[self._mask.name], 1)
            return op("Reshape", op("Sub", total, self._tokens) if total else self._length("past"), [1, 1])
        if self._mask is None:
            raise CannotMendError("no input of the file says how many tokens came before")
        return op("Max", op("Sub", self._real_tokens, self._tokens), 0)

    @property
    def _counts_real_tokens(self) -> bool:
        """Whether only the mask says how much of a cache of fixed size is padding."""
        signature = self._signature
        is_padded = signature.decodes and signature.cache_layout == "left-padded"
        return is_padded and self._mask is not None and not signature.having(*COUNTERS)

    @cached_property
    def _real_tokens(self) -> ir.Value:
        assert self._mask is not None
        return self.editor.op("ReduceSum", self._integers(self._mask), [1])

    @cached_property
    def _tokens(self) -> ir.Value:
        signature = self._signature
        tokens = self._length("tokens")
        stretch = signature.positions_per_token
        if (hop := signature.samples_per_token) > 1 or signature.first_samples > 1:
            tokens = self.editor.op(
                "Div", self.editor.op("Add", tokens, 2 * hop - 1 - signature.first_samples), hop
            )
        return tokens if stretch == 1 else self.editor.op("Mul", tokens, stretch)

    @property
    def _mask(self) -> TensorInfo | None:
        return next((info for info in self._signature.having(Role.MASK) if len(info.axes) == 2), None)

    def _length(self, axis: str) -> ir.Value:
        for info in (each for each in self._signature.having(*CONTENT, Role.PAST) if axis in each.axes):
            return self.editor.length(self._values[info.name], info.axes.index(axis))
        raise CannotMendError(f"no input of the file has an axis for the {axis}")

    def _first(self, role: Role) -> TensorInfo | None:
        return next(iter(self._signature.having(role)), None)

    def _integers(self, info: TensorInfo) -> ir.Value:
        value = self._values[info.name]
        return (
            value if value.dtype == ir.DataType.INT64 else self.editor.op("Cast", value, to=ir.DataType.INT64)
        )
