"""`check`: gate an ONNX file that something else wrote."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rope_export.api.shapes import asked_sizes
from rope_export.core.codes import parse_ignored
from rope_export.core.errors import RequestError
from rope_export.core.results import Report
from rope_export.core.sizes import Grid, Size
from rope_export.core.targets import parse_target
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.reading import OpenModel, opened, read_model
from rope_export.rules.everything import rule_findings
from rope_export.runtimes.providers import Provider, available_provider
from rope_export.verification.inspection import NOT_COMPARED, file_subject, look_inside, run_sizes
from rope_export.verification.running import FileRunner
from rope_export.verification.whole_model import arithmetic_unit

if TYPE_CHECKING:
    from rope_export.backbones.eager import Backbone
    from rope_export.backbones.loading import Model


def check(
    file: str | os.PathLike[str],
    *,
    against: "Model | None" = None,
    provider: str = "cpu",
    target: str = "portable",
    part: str | None = None,
    grid: str | Grid | Iterable[str | Grid] | None = None,
    length: int | Iterable[int] | None = None,
    ignore: str | Iterable[str] = (),
) -> Report:
    """Apply the target's rules and run the file at several sizes. `against` adds the numbers."""
    path, aim, runtime = Path(file), parse_target(target), available_provider(provider)
    ignored, sizes, report = parse_ignored(ignore), asked_sizes(grid, length), Report()
    if part is not None and against is None:
        raise RequestError("--part chooses a part of the model to compare with.", "Add --against MODEL.")
    with tempfile.TemporaryDirectory() as scratch:
        source = opened(read_model(path), Path(scratch))
        subject, feeder = file_subject(os.fspath(file), source.model, runtime.name, aim), Feeder(source.model)
        require_runnable(feeder, runtime)
        backbone = None if against is None else model_for(source, against, part)
        require_sizes_suit(sizes, backbone.inputs.grid if backbone else feeder.two_dimensional, feeder)
        for found in rule_findings(path, source.model, aim):
            report.add_finding(subject, found)
        with FileRunner(path, source.model, runtime, subject, report) as runner:
            if backbone is None:
                run_sizes(runner, feeder, list(dict.fromkeys(map(feeder.fitted, sizes))) or feeder.sizes())
                report.notes.append(NOT_COMPARED)
            else:
                from rope_export.verification.gate import Gate

                Gate(backbone, source.model, runner, arithmetic_unit(source.model, runtime)).run(
                    report, sizes
                )
        if any(case.status != "not_run" for case in report.cases):
            look_inside(source, subject, aim.fp16_only or runtime.fp16_only, report)
    return report.ignore(ignored)


def model_for(source: OpenModel, against: "Model", part: str | None) -> "Backbone":
    from rope_export.backbones.loading import load_backbone

    outputs = source.model.graph.outputs
    width = outputs[0].shape[-1] if outputs[0].shape else None
    names = [value.name for value in outputs]
    logits = "logits" in names or ("last_hidden_state" not in names and isinstance(width, int) and width)
    return load_backbone(against, part, logits)


def require_runnable(feeder: Feeder, provider: Provider) -> None:
    if provider.static and not feeder.static:
        raise RequestError(
            f"Provider {provider.name} runs fixed sizes only, and the file's are dynamic.",
            "Fix them with `rope-export fix` and --grid or --length.",
        )


def require_sizes_suit(sizes: list[Size], two_dimensional: bool, feeder: Feeder | None = None) -> None:
    for size in sizes:
        if bool(size.grid) != two_dimensional:
            wanted = "--grid HxW" if two_dimensional else "--length N"
            raise RequestError(f"The model does not take {size}.", f"Use {wanted}.")
        if feeder and (fitted := feeder.fitted(size)).tokens != size.tokens:
            raise RequestError(
                f"The file is fixed at {fitted}, so it cannot take {size}.", "Leave the size out."
            )
