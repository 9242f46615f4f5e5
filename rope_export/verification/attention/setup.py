"""What the proofs of all the layers of one file share."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from rope_export.core.sizes import Size
from rope_export.detect.attention.boundaries import BoundaryFinder
from rope_export.detect.sites import Detection
from rope_export.onnx_files.interface.feeding import Feeder


@dataclass(frozen=True)
class Setup:
    detection: Detection
    feeder: Feeder
    # The positions in range, or the patches along a side.
    count: int
    fixed_grid: Size | None
    # The tables that the sweep has judged, and the operators that look their rows up.
    swept_tables: Collection[ir.Value]
    swept_nodes: Collection[ir.Node]
    # The nodes of every rotation that was recognised.
    rotation_nodes: Collection[ir.Node]

    @cached_property
    def boundary_finder(self) -> BoundaryFinder:
        return BoundaryFinder(self.detection.evaluator, self.count)
