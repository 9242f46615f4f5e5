"""Builds each token's position, and an image's grid, anew from a file's inputs."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from rope_export.core.rope import Rope
from rope_export.detect.tables.sampling import COUNTERS
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature, TensorInfo

POSITION_TYPE = np.dtype(np.int64)


class CannotMendError(Exception):
    """A repair cannot be made. The message completes "It was left alone because ..."."""


class Positions:
    """Adds the nodes that compute positions and lengths, in int64.

    They go to the start of the graph, where every layer can read them.
    """

    def __init__(self, model: ir.Model, signature: Signature) -> None:
        self.editor = Editor(model.graph[0])
        self._signature = signature
        self._values = {value.name: value for value in model.graph.inputs}

    def for_rope(self, rope: Rope) -> ir.Value:
        """Return the positions in the shape of `export`'s position_ids.

        Raises:
            CannotMendError: The file's inputs do not tell them.
        """
        given = self._first(Role.POSITIONS)
        if rope.axis_count > 1 and not (given and "axes" in given.axes):
            raise CannotMendError(f"the file has no input for positions on {rope.axis_count} axes")
        if given is not None:
            return self._from_input(given, rope)
        if self._counts_real_tokens:
            return self._from_mask()
        return self._from_offset()

    def _from_input(self, given: TensorInfo, rope: Rope) -> ir.Value:
        op = self.editor.op
        ids = self._integers(given)
        axes = given.axes
        if rope.kind == "axial":
            return op("Reshape", ids, [-1, 2])
        if "axes" in axes and rope.axis_count == 1:
            return op("Gather", ids, 0, axis=axes.index("axes"))
        return ids if "batch" in axes else op("Unsqueeze", ids, [len(axes) - 1])

    def _from_mask(self) -> ir.Value:
        """Count the real tokens before each new one."""
        op = self.editor.op
        assert self._mask is not None
        counts = op("CumSum", self._integers(self._mask), 1)
        # Padding gets position 0, since a lookup has no row for -1.
        positions = op("Max", op("Sub", counts, 1), 0)
        start_of_new_tokens = op("Neg", self._tokens)
        return op("Slice", positions, start_of_new_tokens, [np.iinfo(np.int64).max], [1])

    def _from_offset(self) -> ir.Value:
        """Count on from the tokens that came before."""
        op = self.editor.op
        offset = self._offset
        indices = op("Range", 0, op("Squeeze", self._tokens), 1)
        return op("Add", offset, op("Unsqueeze", indices, [0]))

    @cached_property
    def grid(self) -> ir.Value:
        """The height and width of the image, in patches."""
        op = self.editor.op
        if given := self._first(Role.GRID):
            return op("Reshape", self._integers(given), [2])
        image = self._first(Role.PIXELS)
        if not image:
            raise CannotMendError("the file takes neither an image nor a grid")
        sides = op("Gather", op("Shape", self._values[image.name]), [2, 3])
        return op("Div", sides, self._signature.patch_size)

    @cached_property
    def lengths(self) -> tuple[ir.Value, ir.Value]:
        """Each row's last index, and the longest length, in int32 as GroupQueryAttention takes them."""
        op = self.editor.op
        totals = self._real_tokens if self._mask else op("Add", self._offset, self._tokens)
        totals = op("Expand", op("Reshape", totals, [-1]), self._length("batch"))
        longest = self._mask_length() if self._mask else op("Gather", totals, [0])

        last_indices = op("Cast", op("Sub", totals, 1), to=ir.DataType.INT32)
        total_length = op("Cast", op("Squeeze", longest), to=ir.DataType.INT32)
        return last_indices, total_length

    @cached_property
    def _offset(self) -> ir.Value:
        """The number of tokens that came before, as `[batch or 1, 1]`."""
        op = self.editor.op
        if given := self._first(Role.CACHE_POSITIONS):
            return op("Gather", op("Reshape", self._integers(given), [1, -1]), [0], axis=1)
        if given := self._first(Role.PAST_LENGTH):
            return op("Reshape", self._integers(given), [-1, 1])
        # These count the new tokens too, and an index is one less than a length.
        for role, surplus in ((Role.TOTAL_LENGTH, 0), (Role.LAST_INDEX, -1)):
            if given := self._first(role):
                count = op("Reshape", self._integers(given), [-1, 1])
                return op("Sub", count, op("Add", self._tokens, surplus))

        if not self._signature.decodes:
            return self.editor.constant(np.zeros((1, 1), np.int64))
        if self._signature.cache_layout == "growing":
            past = op("Sub", self._mask_length(), self._tokens) if self._mask else self._length("past")
            return op("Reshape", past, [1, 1])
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
        """The number of tokens in each row of the mask that are not padding."""
        assert self._mask is not None
        return self.editor.op("ReduceSum", self._integers(self._mask), [1])

    @cached_property
    def _tokens(self) -> ir.Value:
        """The number of new positions. An audio model makes one token of many samples."""
        op = self.editor.op
        signature = self._signature
        tokens = self._length("tokens")
        hop = signature.samples_per_token
        if hop > 1 or signature.first_samples > 1:
            tokens = op("Div", op("Add", tokens, 2 * hop - 1 - signature.first_samples), hop)
        if signature.positions_per_token != 1:
            tokens = op("Mul", tokens, signature.positions_per_token)
        return tokens

    @property
    def _mask(self) -> TensorInfo | None:
        """The padding mask, which is `[batch, past + tokens]`."""
        for info in self._signature.having(Role.MASK):
            if len(info.axes) == 2:
                return info
        return None

    def _mask_length(self) -> ir.Value:
        assert self._mask is not None
        return self.editor.length(self._values[self._mask.name], 1)

    def _length(self, axis: str) -> ir.Value:
        """Return the length of a named axis, from the first input that has it."""
        for info in self._signature.having(*CONTENT, Role.PAST):
            if axis in info.axes:
                return self.editor.length(self._values[info.name], info.axes.index(axis))
        raise CannotMendError(f"no input of the file has an axis for the {axis}")

    def _first(self, role: Role) -> TensorInfo | None:
        return next(iter(self._signature.having(role)), None)

    def _integers(self, info: TensorInfo) -> ir.Value:
        value = self._values[info.name]
        if value.dtype == ir.DataType.INT64:
            return value
        return self.editor.op("Cast", value, to=ir.DataType.INT64)
