"""`check`: gate an ONNX file that something else wrote."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from rope_export.api.options import CheckOptions, taking
from rope_export.api.requests import Gate, asked_sizes, require_runnable, require_sizes_suit
from rope_export.core.errors import RequestError
from rope_export.core.results import Report
from rope_export.core.sizes import Size
from rope_export.onnx_files.cache_roles import is_cache_name
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.reading import OpenModel, opened, read_model
from rope_export.onnx_files.roles import infer_signature
from rope_export.verification.inspection import (
    apply_rules,
    file_subject,
    look_inside,
    require_reach,
    show_signature,
)
from rope_export.verification.loop import running
from rope_export.verification.model_scenarios import Reach, model_scenarios
from rope_export.verification.reference import Reference

if TYPE_CHECKING:
    from rope_export.backbones.eager import Backbone
    from rope_export.backbones.loading import Model

NOT_COMPARED = (
    "No numbers were compared. The file was only inspected and run; add --against MODEL to compare."
)


@taking(CheckOptions)
def check(options: CheckOptions) -> Report:
    """Apply the target's rules and run the file at several sizes. `against` adds the numbers.

    Raises RequestError where the command line ends with status 2.
    """
    path, gate, sizes, report = Path(options.file), Gate.of(options), asked_sizes(options), Report()
    with tempfile.TemporaryDirectory() as scratch:
        source = opened(read_model(path), Path(scratch))
        subject = file_subject(os.fspath(options.file), source.model, gate.provider.name, gate.target)
        model, feeder = model_and_feeder(source, options.against, options.part, sizes)
        signature = feeder.signature
        require_runnable(signature, gate.provider)
        grid = model.inputs.grid if model else signature.two_dimensional
        require_sizes_suit(sizes, grid, signature)
        apply_rules(path, source.model, gate.target, subject, report)
        show_signature(signature, subject, report)
        if model:
            from rope_export.verification.against_model import ModelComparison

            ModelComparison(model, source, path, Path(scratch), gate.provider, subject).run(
                report, sizes, gate.max_position
            )
        else:
            scenarios = model_scenarios(
                signature,
                grid,
                sizes,
                Reach(gate.max_position, gate.max_position is not None, compared=False),
            )
            with running(path, source.model, gate.provider, feeder, subject, report) as runner:
                runner.run(scenarios, [Reference()])
            report.notes.append(NOT_COMPARED)
        if "runs" in report.checked:
            look_inside(source, feeder, subject, gate.fp16_device, report)
    require_reach(gate.max_position, subject, report.ignore(gate.ignored))
    return report.ignore(gate.ignored)


def model_and_feeder(
    source: OpenModel, against: "Model | None", part: str | None, sizes: list[Size]
) -> "tuple[Backbone | None, Feeder]":
    """With a model, the file is fed as that describes its inputs."""
    if against is None:
        if part is not None:
            raise RequestError("--part chooses a part of the model to compare with.", "Add --against MODEL.")
        return None, Feeder(infer_signature(source.model))
    from rope_export.backbones.loading import load_backbone
    from rope_export.verification.model_inputs import ModelInputs

    widths = {
        str(value.name): value.shape[-1] if value.shape else None for value in source.model.graph.outputs
    }
    outputs = {
        name: width if isinstance(width, int) else None
        for name, width in widths.items()
        if not is_cache_name(name)
    }
    model = load_backbone(against, part, outputs)
    return model, ModelInputs(model, source.model, sizes).feeder
