"""The rewrites, in their order."""

from functools import cache

from rope_export.core.errors import RunError
from rope_export.core.scenarios import Step
from rope_export.core.targets import Target
from rope_export.graphs.finishing import drop_allowzero
from rope_export.onnx_files.editing import name_apart
from rope_export.onnx_files.functions import inline_functions
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.branches import FoldBranches
from rope_export.rewrite.fixed_sizes import FixSizes, FoldConstants
from rope_export.rewrite.npu.causal_mask import FoldCausalMasks
from rope_export.rewrite.npu.constant_concat import GroupConstants
from rope_export.rewrite.npu.fp16_range import BoundMasks, ScaleNorms
from rope_export.rewrite.npu.gathers import GatherLoneHeads, SimplifyGathers
from rope_export.rewrite.npu.gelu import FuseGelu
from rope_export.rewrite.npu.missing_operators import LowerOperators
from rope_export.rewrite.quantized.output_guard import GuardOutputs
from rope_export.rewrite.quantized.requantizing import DivideQuantized, QuantizeRope, quantize_moved_values
from rope_export.rewrite.rotations.packing import RotateBeforeTransposing
from rope_export.rewrite.rotations.rebuilding import DescribeRope, RebuildRotations
from rope_export.rewrite.rotations.replacing import Tracer, trace_piece
from rope_export.rewrite.rotations.table_batch import BroadcastTables
from rope_export.rewrite.tiles import ReplaceTiles
from rope_export.system.stages import stage
from rope_export.verdict.findings import analysis_finding
from rope_export.verdict.outcomes import BUILT, Unknown


def normalise(workspace: Workspace) -> None:
    """What every later rewrite relies on."""
    source, observed = workspace.source, workspace.observed
    if source.was_unsorted:
        observed.changed.append("the nodes were sorted")
        source.was_unsorted = False
    if source.model.functions:
        inline_functions(source.model)
        observed.changed.append("functions were inlined")


def rewrite_for(
    workspace: Workspace,
    target: Target,
    fixed: Step | None = None,
    max_position: int | None = None,
    tracer: Tracer | None = None,
) -> None:
    """Change the workspace's file in place. `fixed` gives the sizes to fix it at."""
    model, observed = workspace.source.model, workspace.observed
    stage(f"Rewriting for {target.name}")
    normalise(workspace)
    if fixed:
        FixSizes(workspace, fixed)(model)
    passes: list[Rewrite] = [BroadcastTables(workspace), FoldBranches(workspace), ReplaceTiles(workspace)]
    rebuild = RebuildRotations(workspace, target, max_position, tracer or cache(trace_piece))
    if workspace.feeder.signature.static and (fixed or target.static):
        # The RoPE is described before its tables become constants.
        passes += [DescribeRope(workspace), FoldConstants(workspace), rebuild, FoldConstants(workspace)]
        passes += [SimplifyGathers(workspace), GroupConstants(workspace)] if target.static else []
        passes += [LowerOperators(workspace, target)] if target.static else []
        passes += [GatherLoneHeads(workspace), FoldCausalMasks(workspace)] if target.fp16_only else []
    else:
        passes.append(rebuild)
    passes += [RotateBeforeTransposing(workspace)] if target.fused else []
    passes += [ScaleNorms(workspace, target), BoundMasks(workspace, target), QuantizeRope(workspace)]
    passes += [DivideQuantized(workspace)] if "qnn" in target.providers else []
    passes.append(GuardOutputs(workspace))
    if target.has("Gelu") and not target.has("Erf"):
        passes.append(FuseGelu(workspace))
    for each in passes:
        try:
            each(model)
        except RunError as error:
            found = analysis_finding(error, each.work)
            if each is rebuild and target.fused:
                observed.outcomes.append(Unknown(BUILT, "the rotations were not fused", found))
            else:
                # The file is left as it was, and the checks of the result find whatever it still needs.
                observed.warnings.append(found)
    if observed.changed:
        quantize_moved_values(model)
    name_apart(model)
    if not target.allowzero and (count := drop_allowzero(model)):
        observed.changed.append(f"{count} Reshape nodes lost allowzero")
