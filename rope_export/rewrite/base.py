"""What every rewrite shares: the file, how to feed it, and an account of what was and was not changed."""

from abc import abstractmethod
from dataclasses import dataclass, field

import onnx_ir as ir

from rope_export.detect.probes import probes
from rope_export.detect.tables.quantizers import Quantization
from rope_export.onnx_files.editing import needed_values, remove_unused
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.rewrite.opset import raise_opset
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator
from rope_export.verdict.observations import Observations


@dataclass
class Workspace:
    """The file that is being rewritten, and what one rewrite leaves for later ones."""

    # A rewrite that changes the file's inputs gives it another feeder.
    file: OnnxFile
    observed: Observations = field(default_factory=Observations)
    # How the RoPE was quantized, while it is in floats; and whether its angles were.
    quantization: Quantization | None = None
    quantized_angles: bool = False
    # Whether attention layers may become single nodes, and whether any did.
    fuses_attention: bool = True
    has_fused_attention: bool = False

    def raise_opset(self, opset: int) -> None:
        self.observed.changed.append(f"the opset went from {self.file.model.opset_imports['']} to {opset}")
        raise_opset(self.file.model, opset)

    def probes(self) -> list[Evaluation]:
        """Return evaluations of the graph as it is now, at a few small sizes and without its weights."""
        return probes(PartialEvaluator(self.file.model, self.file.feeder))


class Rewrite(ir.passes.InPlacePass):
    """One change to a graph. A subclass gives `rewrite`, and the nodes that it leaves unused are removed.

    It raises RunError, before it changes anything, if the part of the graph that it needs cannot be
    evaluated.
    """

    # What it does, for the finding that reports such an error: "Replacing Tile".
    work: str

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.file = workspace.file
        self.observed = workspace.observed

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        needed = needed_values(model.graph)
        changes_before = len(self.observed.changed)
        self.rewrite(model)
        remove_unused(model.graph, needed)
        return ir.passes.PassResult(model, len(self.observed.changed) > changes_before)

    @abstractmethod
    def rewrite(self, model: ir.Model) -> None:
        """Change the model in place, and list what was and was not changed in `self.observed`."""
