"""`backbone`: make a whole model's RoPE exportable, export the model, and verify it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rope_export.core.dtypes import DType, parse_dtype
from rope_export.core.errors import RequestError, UnsupportedError
from rope_export.graphs.plan import default_max_position, require_expressible
from rope_export.onnx_files.example_inputs import Examples, read_examples
from rope_export.onnx_files.metadata import RANDOM, WEIGHTS, graph_metadata, position_range, record_writer
from rope_export.onnx_files.output_kinds import written_by
from rope_export.onnx_files.reading import OpenModel, opened
from rope_export.onnx_files.writing import Draft, write_draft
from rope_export.request.against import against_backbone
from rope_export.request.gate import Gate, Shape, require_sizes_suit, require_whole_blocks
from rope_export.request.options import BackboneOptions, taking
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.pipeline import rewrite_for
from rope_export.rules.interface import input_findings, opset_findings
from rope_export.sources.hub import located
from rope_export.system.files import scratch_beside, scratch_folder
from rope_export.system.protection import writing
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.findings import finding, with_stack
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import BUILT, OUTPUTS, RULES, Failed, Passed, Unknown
from rope_export.verdict.results import Report, Subject
from rope_export.verification.inspection import apply_rules
from rope_export.verification.reach import reach_outcomes
from rope_export.verification.whole_file import Runnable, Scope, WholeFile

if TYPE_CHECKING:
    from torch import nn

    from rope_export.backbones.reference.backbone import Backbone
    from rope_export.backbones.spellings.mending import Spellings
    from rope_export.backbones.tracing.graph_interface import Form
    from rope_export.backbones.tracing.size_branches import Branches

# transformers' names for them. A trace would take minutes to find the same.
DELTA_RULE = re.compile(r"(torch_)?chunk_\w*delta_\w+")


@taking(BackboneOptions)
def backbone(options: BackboneOptions) -> Report:
    """Export a patched copy of a model, and write `output` if it agrees with the model.

    `model` may also be a torch module, or a module with its inputs. It is left unpatched.
    Raises RequestError where the command line ends with status 2.
    """
    gate, dtype, shape = Gate.of(options), parse_dtype(options.dtype), Shape.of(options)
    where = f"Target {gate.target.name} on {gate.provider.name}"
    if dtype.name not in set(gate.target.dtypes) & set(gate.provider.dtypes):
        raise UnsupportedError(f"{where} has no {dtype.name}.", "Use fp32 or fp16.")
    _require_sizes(options, gate, shape)
    output = None if options.output is None else Path(options.output)
    outputs = [(output, written_by("backbone"))]
    with writing(outputs, options.force), scratch_beside(output) if output else scratch_folder() as scratch:
        report, draft = _export(options, gate, dtype, shape, scratch)
        if report.passed and draft and output:
            report.written += draft.publish(output)
    return report.after_running("backbone", "fix")


def _export(
    options: BackboneOptions, gate: Gate, dtype: DType, shape: Shape, scratch: Path
) -> tuple[Report, Draft | None]:
    from rope_export.backbones.loading.resolve import load_backbone

    source = located(options.model, options.revision, options.subfolder)
    examples = read_examples(options.inputs)
    model = load_backbone(source, options.part, {"logits": None} if options.cache else None, examples)
    if model.has_random_weights and options.output is not None and not options.random_weights:
        raise RequestError(
            f"{model.name} has no weights, so the file would not be the trained model.",
            "Name a folder that has them. To write the model with random weights, pass --random-weights.",
        )
    name = "model.onnx" if options.output is None else Path(options.output).name
    return _Export(model, gate, dtype, shape, options.cache, examples).carry_out(scratch, name)


def _require_sizes(options: BackboneOptions, gate: Gate, shape: Shape) -> None:
    if gate.static and shape.model_size() is None and (options.cache or not options.inputs):
        raise RequestError(
            f"Target {gate.target.name} on {gate.provider.name} takes fixed sizes only.",
            "Add --length N and --past N." if options.cache else "Add --grid or --length.",
        )
    if shape.past and not options.cache:
        raise RequestError("--past is the length of a decoder's cache.", "Add --cache.")
    if options.cache and shape.length and not shape.past:
        raise RequestError(
            "With its past fixed at 0, a decoder could not generate.",
            "Add --past N: the most tokens that come before a step.",
        )


class _Export:
    def __init__(
        self,
        model: "Backbone",
        gate: Gate,
        dtype: DType,
        shape: Shape,
        cache: bool,
        examples: Examples | None,
    ) -> None:
        from rope_export.backbones.inputs import Latents, OnlyExamples
        from rope_export.backbones.vision_towers import Patches

        size = shape.model_size()
        if size and isinstance(model.inputs, Latents | OnlyExamples):
            raise RequestError(
                "--grid and --length do not say what all of this model's sizes are.",
                "Leave them out. For a target of fixed sizes, --inputs FILE.npz gives every one.",
            )
        if examples and gate.static and size is None:
            model = replace(model, inputs=OnlyExamples.of(examples), from_config=None)
        self._model, self._gate, self._dtype, self._size = model, gate, dtype, size
        self._cache, self._past, self._examples = cache, shape.past, examples
        self._observed = Observations()
        self._sizes = [size] if size and not cache else []
        self._subject = Subject(
            source=model.name,
            label=model.name,
            dtype=dtype.name,
            provider=gate.provider.name,
            target=gate.target.name,
            graph="model",
        )
        if size:
            require_sizes_suit([size], model.inputs.grid)
            require_whole_blocks(size, getattr(model.inputs, "merge", 1))
        if size and size.batch > 1 and (not model.inputs.batched or isinstance(model.inputs, Patches)):
            raise RequestError("The model takes one image at a time.", "Leave out --batch.")
        # With fixed sizes, no position past them can occur.
        count = size and size.longest_side + (shape.past or 0)
        # A grid's positions become constants, and need not start at 0.
        is_bounded = gate.max_position is None and not model.inputs.grid
        self._last = count - 1 if count and is_bounded else gate.max_position
        if count and self._last is not None and count > self._last + 1:
            raise RequestError(f"The sizes go past position {self._last}.", "Raise --max-position.")
        for rope in (each.rope for each in model.variants if each.rope.integer_positions):
            reach = default_max_position(rope, gate.target) if self._last is None else self._last
            require_expressible(rope, gate.target, reach, gate.provider.fp16_only)

    def carry_out(self, scratch: Path, name: str) -> tuple[Report, Draft | None]:
        import torch

        from rope_export.backbones.input_axes import traced_size
        from rope_export.backbones.recognition import watched_run
        from rope_export.backbones.tracing.failures import export_finding
        from rope_export.backbones.tracing.graph_interface import cached_form, plain_form
        from rope_export.backbones.tracing.onnx_export import exportable_copy
        from rope_export.verification.outputs.model_inputs import ModelInputs

        gate, observed, subject = self._gate, self._observed, self._subject
        work, drafts = scratch / "work", scratch / "draft"
        for folder in (work, drafts):
            folder.mkdir()
        # Copied before it has run, since a model may keep tables for the sizes that it has seen.
        module = exportable_copy(self._model.module, self._dtype)
        self._model.lift_bf16()
        form = (
            cached_form(self._model, self._size, self._past)
            if self._cache
            else plain_form(self._model, self._size)
        )
        inputs = self._model.inputs
        ran = watched_run(self._model.module, inputs.make(self._size or traced_size(inputs)))
        if not self._size and any(map(DELTA_RULE.fullmatch, ran.functions)):
            raise UnsupportedError(
                "Its delta-rule layers loop over chunks of tokens, and a graph here has no Loop.",
                "Fix the length with --length N.",
            )
        stage("Exporting")
        try:
            source, branches = self._exported(module, form, ran.spellings, work)
        except torch.onnx.OnnxExporterError as error:
            observed.outcomes.append(Failed(BUILT, with_stack(export_finding(error, ran.spellings), error)))
            return gate.judge("backbone", observed, subject), None
        feeder = ModelInputs(self._model, source.model, self._sizes).feeder
        rewrite_for(Workspace(source, feeder, observed), gate.target, None, self._last)
        observed.outcomes.append(Passed(BUILT))
        record_writer(source.model, "backbone")
        draft = write_draft(source, drafts / name)
        self._apply_rules(draft, source, form)

        against = against_backbone(self._model)
        scope = Scope(
            gate.max_position,
            self._sizes,
            self._examples,
            has_fixed_sizes=bool(self._size),
            is_own=True,
            branches=branches.sizes,
        )
        runnable = Runnable(source, draft.path, work, gate.provider, gate.further_providers(source.model))
        file = WholeFile(source.model, feeder, against, subject, scope, runnable)
        observed.extend(file.examine_rope())
        runs = file.examine_runs()
        observed.extend(runs)
        observed.outcomes += self._unexplored(branches, runs)
        observed.extend(file.examine_on_devices(runs))
        if gate.fp16_device:
            observed.extend(file.examine_angles(fp16_device=True))
        observed.outcomes += reach_outcomes(gate.max_position, observed.outcomes)
        return gate.judge("backbone", observed, subject, runnable.further, against), draft

    def _apply_rules(self, draft: Draft, source: OpenModel, form: "Form") -> None:
        from rope_export.backbones.tracing.onnx_export import interface_of

        target = self._gate.target
        self._observed.extend(apply_rules(draft.path, source.model, target, self._subject))
        left_out = set(form.optional) - {value.name for value in source.model.graph.inputs}
        interface = interface_of(form, target, self._dtype)
        wanted = {name: each for name, each in interface.items() if name not in left_out}
        self._observed.add_findings(RULES, input_findings(source.model, wanted))
        self._observed.add_findings(RULES, opset_findings(source.model, target.opset))

    def _unexplored(self, branches: "Branches", runs: Observations) -> Iterator[Unknown]:
        """Where the model runs and the search gave up, a further branch may lie that nothing compared."""
        from rope_export.backbones.reference.footprint import Footprint

        if not runs.went_to_its_end(OUTPUTS):
            return
        for size, reason in branches.unexplored.items():
            is_in_range = self._gate.max_position is None or size.longest_side <= self._gate.max_position + 1
            if is_in_range and not Footprint(self._model).limit_at(size):
                message = (
                    f"The model branches at {size}, and further branches could not be looked for: {reason}"
                )
                yield Unknown(OUTPUTS, "a branch was not explored", finding(codes.UNTESTED_RANGE, message))

    def _exported(
        self, module: "nn.Module", form: "Form", spellings: "Spellings", work: Path
    ) -> tuple[OpenModel, "Branches"]:
        from rope_export.backbones.input_axes import traced_size
        from rope_export.backbones.inputs import Image
        from rope_export.backbones.tracing.onnx_export import export_copy
        from rope_export.backbones.tracing.quick_trace import quick_trace
        from rope_export.backbones.tracing.size_branches import Trace, sizes_past_assumptions
        from rope_export.backbones.tracing.swapping import swap_known

        target, observed, inputs = self._gate.target, self._observed, self._model.inputs
        traced = self._size or traced_size(inputs)
        patched = swap_known(module, target, self._last)
        observed.changed += [
            f"{name}: {kind} was swapped for an exportable module" for name, kind in patched.swapped.items()
        ]
        observed.left_alone += [f"{name}: {reason}" for name, reason in patched.left.items()]
        if isinstance(inputs, Image) and not inputs.batched:
            observed.notes.append("The model takes one image at a time, so the graph's batch is 1.")
        model, program = export_copy(module, form, spellings, target, self._dtype)
        retrace = partial(quick_trace, self._model.module, inputs, spellings)
        branches = sizes_past_assumptions(Trace(program, form.dims, traced, spellings.conditions), retrace)
        observed.changed += [f"{where}: {what}" for what, where in spellings.mended.items()]
        valid = position_range(patched.max_position) | (
            {"grid": traced.grid} if self._size and traced.grid else {}
        )
        model.metadata_props.update(graph_metadata(target.name, "model", self._dtype.name, valid))
        if self._model.has_random_weights:
            model.metadata_props[WEIGHTS] = RANDOM
        return opened(model, work), branches
