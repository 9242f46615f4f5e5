"""Inputs for a file that comes with no model, from the usual names and ranks."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.sizes import MAX_ELEMENTS, Size
from rope_export.onnx_files.metadata import VALID_RANGE
from rope_export.onnx_files.nodes import fed_inputs

LENGTHS = (Size(1), Size(7, batch=2), Size(11, batch=3), Size(37), Size(130, batch=2))
GRIDS = (Size(1, (1, 1)), Size(15, (3, 5), 2), Size(15, (5, 3), 3), Size(77, (7, 11)), Size(196, (14, 14)))
PAST = re.compile(r"past|cache(?!_position)|key_values")
# A multiple of both usual patch sizes, for a file that does not show its own.
ANY_PATCH = 112
# Qwen2-VL merges patches in blocks of 2 x 2.
MERGED = 2
MAX_GAP = 3


@dataclass(frozen=True)
class Probe:
    size: Size
    first_position: int = 0
    padding: Literal["left", "right", None] = None
    # RoPE hides a shift of a whole row or axis. Uneven steps show a graph that mixes those up.
    gaps: bool = False

    @property
    def end(self) -> int:
        return self.first_position + self.size.tokens * (MAX_GAP if self.gaps else 1)

    @property
    def mask(self) -> np.ndarray:
        """`[batch, tokens]`, with another amount of padding in each row."""
        tokens, rows = self.size.tokens, np.arange(self.size.batch)[:, None]
        mask = np.arange(tokens) >= np.minimum(tokens // 3 + rows + 1, tokens - 1) * bool(self.padding)
        return mask[:, ::-1] if self.padding == "right" else mask

    def __str__(self) -> str:
        details = [f"from position {self.first_position}"] * bool(self.first_position)
        details += [f"padded on the {self.padding}"] * bool(self.padding) + ["uneven positions"] * self.gaps
        return ", ".join([str(self.size), *details])


def irregular_probes(size: Size, masks: bool, positions: bool) -> list[Probe]:
    probes = [Probe(size, padding="left"), Probe(size, padding="right")] * masks + [
        Probe(size, gaps=True)
    ] * positions
    return probes if size.tokens > 1 else []


def dimensions(value: ir.Value) -> list[int | None]:
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        raise RequestError(
            f"The input {value.name} is not a tensor of known rank, so it cannot be fed.",
            "Export the model with a shape for each input.",
        )
    return [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]


def is_position_input(value: ir.Value) -> bool:
    return "position" in str(value.name).lower() and not (value.dtype and value.dtype.is_floating_point())


class Feeder:
    def __init__(self, model: ir.Model) -> None:
        self._inputs = fed_inputs(model)
        names = [str(value.name) for value in self._inputs]
        self._packed = any("grid_thw" in name for name in names)
        self.roles = {value: self._roles(value) for value in self._inputs}
        image = next((value for value, roles in self.roles.items() if "height" in roles), None)
        self.patch = _patch_size(image) if image else 1
        self.takes_grid = any("grid" in name for name in names)
        self.two_dimensional = image is not None or self.takes_grid
        self.masks = [
            value for value in self._inputs if "mask" in str(value.name) and len(dimensions(value)) == 2
        ]
        self.takes_positions = any(map(is_position_input, self._inputs))
        self.last_position = _recorded_last_position(model)
        self.static = not self.takes_grid and all(None not in dimensions(value) for value in self._inputs)

    def sizes(self) -> list[Size]:
        """Ascending, and as far as the file's fixed axes allow."""
        sizes = list(dict.fromkeys(map(self.fitted, GRIDS if self.two_dimensional else LENGTHS)))
        return sizes[:1] + [size for size in sizes[1:] if self.reaches(Probe(size))]

    def reaches(self, probe: Probe) -> bool:
        """Whether its positions are within the range that the file records, if it records one."""
        # Each row and each of MRoPE's axes starts one position later.
        stagger = probe.size.batch + 1 if self.takes_positions else 0
        end = probe.size.longest_side if probe.size.grid and not self.takes_positions else probe.end + stagger
        return self.last_position is None or end <= self.last_position + 1

    def fitted(self, size: Size) -> Size:
        fixed: dict[str, int] = {}
        for value in reversed(self._inputs):
            fixed |= {
                role: dim for role, dim in zip(self.roles[value], dimensions(value), strict=True) if dim
            }
        size = replace(size, batch=fixed.get("batch", size.batch if self._has("batch") else 1))
        if size.grid is None:
            return replace(size, tokens=fixed.get("tokens", size.tokens))
        height, width = (
            max(fixed[role] // self.patch, 1) if role in fixed else side
            for role, side in zip(("height", "width"), size.grid, strict=True)
        )
        return replace(size, tokens=height * width, grid=(height, width))

    def shapes(self, size: Size) -> dict[ir.Value, list[int]]:
        height, width = size.grid or (1, 1)
        lengths = {
            "batch": size.batch,
            "tokens": size.tokens * (MERGED**2 if self._packed else 1),
            "height": height * self.patch,
            "width": width * self.patch,
            "channels": 3,
            "axes": 3,
            "past": 0,
        }
        return {
            value: [
                lengths.get(role, 1) if dim is None else dim
                for role, dim in zip(roles, dimensions(value), strict=True)
            ]
            for value, roles in self.roles.items()
        }

    def feeds(self, probe: Probe, seed: int = 0) -> Arrays:
        random, shapes = np.random.default_rng(seed), self.shapes(probe.size)
        if (elements := sum(map(math.prod, shapes.values()))) > MAX_ELEMENTS:
            raise RequestError(
                f"At {probe.size}, the inputs hold {elements:,} values. The limit is {MAX_ELEMENTS:,}.",
                "Use a smaller size.",
            )
        return {str(value.name): self._array(value, shape, probe, random) for value, shape in shapes.items()}

    def _has(self, role: str) -> bool:
        return any(role in roles for roles in self.roles.values())

    def _roles(self, value: ir.Value) -> list[str]:
        name, dims = str(value.name).lower(), dimensions(value)
        roles: list[str]
        if "grid" in name:
            roles = []
        elif "image_sizes" in name:
            roles = ["batch"]
        elif PAST.search(name):
            roles = ["batch", *[""] * (len(dims) - 3), "past"] if len(dims) > 2 else []
        elif is_position_input(value) and len(dims) == 3:
            roles = ["batch", "tokens"] if dims[2] == 2 and dims[0] != 3 else ["axes", "batch", "tokens"]
        elif len(dims) == 4:
            is_image = "mask" not in name and (_first_convolution(value) or re.search("pixel|image", name))
            roles = ["batch", "", "tokens", "tokens" * ("mask" in name)]
            roles = ["batch", "channels", "height", "width"] if is_image else roles
        elif len(dims) == 1 or self._packed or self._is_axial():
            roles = ["tokens"]
        else:
            roles = ["batch", "tokens"]
        return [*roles, *[""] * len(dims)][: len(dims)]

    def _is_axial(self) -> bool:
        """`position_ids` of `[tokens, 2]`, as opposed to a text model that was fixed at two tokens."""
        names = {value.name for value in self._inputs}
        axial = any(is_position_input(value) and dimensions(value)[1:] == [2] for value in self._inputs)
        return axial and "input_ids" not in names

    def _array(
        self, value: ir.Value, shape: list[int], probe: Probe, random: np.random.Generator
    ) -> np.ndarray:
        assert value.dtype is not None
        name, (height, width) = str(value.name).lower(), probe.size.grid or (1, 1)
        array: np.ndarray
        if value.dtype.is_floating_point():
            # A mask of more than two axes is added to the scores.
            array = (
                np.full(shape, len(shape) == 2)
                if "mask" in name
                else random.standard_normal(shape, np.float32)
            )
        elif "grid" in name:
            array = np.resize(
                [1, MERGED * height, MERGED * width] if self._packed else [height, width], shape
            )
        elif "image_sizes" in name:
            array = np.resize([height * self.patch, width * self.patch], shape)
        elif is_position_input(value) and probe.gaps and "tokens" in self.roles[value]:
            array = random.integers(1, MAX_GAP + 1, shape).cumsum(self.roles[value].index("tokens")) - 1
        elif is_position_input(value):
            # Each row and each axis starts elsewhere, so that a table which serves only one of them shows.
            array = np.indices(shape).sum(axis=0) + probe.first_position
        elif "mask" in name or "token_type" in name or value.dtype == ir.DataType.BOOL:
            array = np.full(shape, "mask" in name)
        else:
            array = random.integers(0, _vocabulary(value), shape)
        if value in self.masks and array.shape == probe.mask.shape:
            array = probe.mask
        return np.asarray(array).astype(value.dtype.numpy())


def _recorded_last_position(model: ir.Model) -> int | None:
    found = re.search(r'"max_position": (\d{1,12})\b', model.metadata_props.get(VALID_RANGE, ""))
    return int(found[1]) if found else None


def _first_convolution(value: ir.Value) -> ir.Node | None:
    """Through the few steps that normalise an image."""
    readers = list(value.consumers())
    for _ in range(4):
        if found := next((node for node in readers if node.op_type == "Conv"), None):
            return found
        steps = [node for node in readers if node.op_type in ("Cast", "Sub", "Div", "Mul")]
        readers = [reader for node in steps for reader in node.outputs[0].consumers()]
    return None


def _patch_size(image: ir.Value) -> int:
    convolution = _first_convolution(image)
    if convolution is None:
        return ANY_PATCH
    stride = max(convolution.attributes.get_ints("strides") or [1])
    kernel = convolution.inputs[1].shape if convolution.inputs[1] else None
    # Overlapping windows mean a stem that goes on shrinking the image.
    return stride if kernel is None or kernel[-1] == stride else math.lcm(stride, 32)


def _vocabulary(ids: ir.Value) -> int:
    tables = [node.inputs[0] for node in ids.consumers() if node.op_type == "Gather"]
    rows = [table.shape[0] for table in tables if table and table.is_initializer() and table.shape]
    return min((count for count in rows if isinstance(count, int)), default=2)
