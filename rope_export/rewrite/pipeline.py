"""Runs the rewrites that a target needs, in their order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.scenarios import Step
from rope_export.core.targets import Target
from rope_export.detect.attention.search import FUSED_ATTENTION
from rope_export.graphs.finishing import drop_allowzero
from rope_export.onnx_files.editing import name_apart
from rope_export.onnx_files.functions import inline_functions
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.branches import FoldBranches
from rope_export.rewrite.fixed_sizes import FixSizes, FoldConstants
from rope_export.rewrite.fusion.activations import FuseSilu
from rope_export.rewrite.fusion.attention import FuseAttention
from rope_export.rewrite.fusion.genai_inputs import AdaptInputs
from rope_export.rewrite.fusion.group_query import UseGroupQueryAttention, require_decoder
from rope_export.rewrite.fusion.kernels import ChooseKernels
from rope_export.rewrite.fusion.norms import FuseNorms, FuseSkipNorms
from rope_export.rewrite.fusion.packing import PackRotations
from rope_export.rewrite.fusion.tidying import Tidy
from rope_export.rewrite.fusion.weights import FoldScales, FoldValueBiases
from rope_export.rewrite.npu.attention_scale import ScaleQueriesAndKeys
from rope_export.rewrite.npu.causal_mask import FoldCausalMasks
from rope_export.rewrite.npu.constant_concat import GroupConstants
from rope_export.rewrite.npu.fp16_range import BoundMasks, ScaleNorms
from rope_export.rewrite.npu.gathers import GatherLoneHeads, SimplifyGathers
from rope_export.rewrite.npu.gelu import FuseGelu
from rope_export.rewrite.npu.missing_operators import LowerOperators
from rope_export.rewrite.output_guard import GuardOutputs
from rope_export.rewrite.quantized.requantizing import DivideQuantized, QuantizeRope, quantize_moved_values
from rope_export.rewrite.rotations.rebuilding import DescribeRope, RebuildRotations
from rope_export.rewrite.rotations.replacing import Tracer, trace_piece
from rope_export.rewrite.rotations.table_batch import BroadcastTables
from rope_export.rewrite.tiles import ReplaceTiles
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.findings import analysis_finding
from rope_export.verdict.outcomes import BUILT, Unknown
from rope_export.verdict.results import Report

NOT_FUSED = "attention was not fused, since the result then failed its comparison"


def target_for_file(target: Target, model: ir.Model) -> Target:
    """Return the target, without its fusions if the file's activations are quantized and need none.

    onnxruntime makes integer kernels of the nodes between quantizers, and a fused node would change which.
    """
    if target.runtime_operators and not target.group_query and _quantizes_activations(model):
        return without_fusions(target)
    return target


def without_fusions(target: Target) -> Target:
    """Return a target that takes the same operators, and for which nodes are not fused."""
    return replace(target, fused=False, swap_by_gather=True)


def _quantizes_activations(model: ir.Model) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in model.graph)


def normalise(workspace: Workspace) -> None:
    """Inline the file's functions, which every later rewrite relies on.

    Loading a file puts its nodes in topological order. If that moved any, it is reported here as a change.
    """
    file = workspace.file
    if file.was_unsorted:
        workspace.observed.changed.append("the nodes were sorted")
        file.was_unsorted = False
    if file.model.functions:
        inline_functions(file.model)
        workspace.observed.changed.append("functions were inlined")


def rewrite_for(
    workspace: Workspace,
    target: Target,
    fixed: Step | None = None,
    max_position: int | None = None,
    tracer: Tracer | None = None,
) -> None:
    """Change the workspace's file in place, so that the target takes it.

    Args:
        workspace: The file, and the account of what was changed.
        target: What the graph may contain.
        fixed: The sizes to fix the file at, if any.
        max_position: The last position of new lookup tables, if not that of `PositionRange.to_build`.
        tracer: Traces the subgraphs that are put in. By default that is done in this process.
    """
    model = workspace.file.model
    observed = workspace.observed
    stage(f"Rewriting for {target.name}")
    if target.group_query:
        require_decoder(workspace.file)
    normalise(workspace)
    if fixed:
        FixSizes(workspace, fixed)(model)

    rebuild = RebuildRotations(workspace, target, max_position, tracer or cache(trace_piece))
    wants_constant_sizes = fixed is not None or target.static
    has_constant_sizes = workspace.file.signature.static
    folds_sizes = wants_constant_sizes and has_constant_sizes
    for rewrite in _rewrites(workspace, target, rebuild, folds_sizes, max_position):
        try:
            rewrite(model)
        except RunError as error:
            failure = analysis_finding(error, rewrite.work)
            if rewrite is rebuild and target.fused and not target.runtime_operators:
                observed.outcomes.append(Unknown(BUILT, "the rotations were not fused", failure))
            else:
                # A rewrite raises before it edits. The checks of the result find what is still needed.
                observed.warnings.append(failure)

    if observed.changed:
        # A rewrite may have put a Reshape or a Transpose between a quantized file's Q/DQ pairs.
        quantize_moved_values(model)
    name_apart(model)
    if not target.allowzero:
        count = drop_allowzero(model)
        if count:
            observed.changed.append(f"{count} Reshape nodes lost allowzero")


def _rewrites(
    workspace: Workspace, target: Target, rebuild: Rewrite, folds_sizes: bool, max_position: int | None
) -> Iterator[Rewrite]:
    """Yield the rewrites that a target needs, in their order.

    The first three give the graph the plain form in which rotations are found. The rotations come next,
    while their tables can still be read. What a chip needs comes last, so that it applies to new nodes too.
    """
    yield BroadcastTables(workspace)
    yield FoldBranches(workspace)
    yield ReplaceTiles(workspace)
    if target.fused and _may_be_tidied(workspace.file.model):
        yield Tidy(workspace, is_last=False)

    if folds_sizes:
        # The RoPE is described before its tables become constants.
        yield DescribeRope(workspace)
        yield FoldConstants(workspace)
    yield rebuild
    if folds_sizes:
        yield FoldConstants(workspace)
    if folds_sizes and target.static:
        yield SimplifyGathers(workspace)
        yield GroupConstants(workspace)
        yield LowerOperators(workspace, target)
    if folds_sizes and target.fp16_only:
        yield GatherLoneHeads(workspace)
        yield FoldCausalMasks(workspace)
    if target.scales_q_and_k:
        yield ScaleQueriesAndKeys(workspace)
    if target.fused:
        yield from _fusions(workspace, target, max_position)

    yield ScaleNorms(workspace, target)
    yield BoundMasks(workspace, target)
    yield QuantizeRope(workspace)
    if "qnn" in target.providers:
        yield DivideQuantized(workspace)
    yield GuardOutputs(workspace, target)
    if target.has("Gelu") and not target.has("Erf"):
        yield FuseGelu(workspace)
    if target.fused and _may_be_tidied(workspace.file.model):
        yield Tidy(workspace, is_last=True)


def may_be_due_to_fusion(report: Report, workspace: Workspace) -> bool:
    """Tell whether a result that failed is worth another try with its attention left as it was.

    A kernel gives other numbers than loose nodes for a query with no keys, and some outputs depend on those.
    """
    failures = {found.code for found in report.findings if found.severity == "error"}
    suspects = {code.name for code in (codes.MISMATCH, codes.RUN_FAILED, codes.INVALID)}
    return workspace.has_fused_attention and not suspects.isdisjoint(failures)


def _fusions(workspace: Workspace, target: Target, max_position: int | None) -> Iterator[Rewrite]:
    """Yield the rewrites that put a runtime's own nodes in, once each rotation is one node."""
    model = workspace.file.model
    yield FuseNorms(workspace, target)
    yield PackRotations(workspace)
    if workspace.fuses_attention:
        yield FuseAttention(workspace, target)
    else:
        workspace.observed.left_alone.append(NOT_FUSED)
    if _may_be_tidied(model):
        # The layers then share one mask, which is read once.
        yield Tidy(workspace, is_last=False)
    if target.group_query:
        yield UseGroupQueryAttention(workspace, max_position)
        yield AdaptInputs(workspace)
    yield ChooseKernels(workspace, target)
    yield FoldValueBiases(workspace)
    yield FoldScales(workspace)
    if target.runtime_operators:
        yield FuseSkipNorms(workspace)
        yield FuseSilu(workspace)


def _may_be_tidied(model: ir.Model) -> bool:
    """Tell whether the graph has attention, and no quantizers, each of which belongs to one node."""
    has_attention = any(
        node.op_type == "Softmax" or FUSED_ATTENTION.search(node.op_type) for node in model.graph
    )
    return has_attention and not _quantizes_activations(model)
