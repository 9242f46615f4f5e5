"""The steps of `bench MODEL`: each target's file is verified, and then timed beside the stock export."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rope_export.backbones.inputs import Tokens
from rope_export.backbones.loading.resolve import load_backbone
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.tracing.decoder_form import cached_form
from rope_export.backbones.tracing.graph_interface import Form, plain_form
from rope_export.benchmark.contenders import STOCK
from rope_export.benchmark.peak_memory import peak_bytes
from rope_export.benchmark.stock_model import write_stock_export
from rope_export.benchmark.timing import bound, median_seconds, timed_session
from rope_export.core.dtypes import Arrays, parse_dtype
from rope_export.core.errors import RequestError, UnsupportedError, root_cause, summary
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.jobs.backbone_export import BackboneJob
from rope_export.jobs.backbone_request import BackboneRequest
from rope_export.onnx_files.interface.cache import padded
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.request.options import BackboneOptions, BenchOptions, several
from rope_export.request.sizes import FixedSizes, require_sizes_suit, require_whole_blocks
from rope_export.rewrite.fusion.genai_inputs import shares_cache
from rope_export.system.stages import stage
from rope_export.verdict.results import Report, Timing, combined
from rope_export.verification.outputs.model_inputs import ModelInputs

TARGETS = ("fused", "onnxruntime")
DECODER_TARGETS = (*TARGETS, "genai")
GRIDS = ((14, 14), (32, 32))
LENGTH = 512
MIN_ROUNDS = 5
# A stock export whose first output is further than this share of its size from ours gets a remark.
LARGEST_DIFFERENCE = 0.05


@dataclass
class _Entry:
    """One file in the race, or why there is none."""

    name: str
    file: OnnxFile | None = None
    remark: str = ""

    def inputs(self, step: Step) -> tuple[Arrays, dict[str, str]]:
        """Return its feeds, and the past that each present is written into."""
        assert self.file is not None
        feeds = self.file.feeder.feeds(step)
        if not shares_cache(self.file):
            return feeds, {}
        # This is how onnxruntime-genai runs it.
        entries = [entry for entry in self.file.signature.cache if entry.past and entry.present]
        for entry in entries:
            feeds[str(entry.past)] = padded(feeds[str(entry.past)], -2, step.total, on_left=False)
        return feeds, {str(entry.present): str(entry.past) for entry in entries}


class ModelRace:
    """Times one whole model. Its files go into `scratch`."""

    def __init__(self, source: str, options: BenchOptions, scratch: Path) -> None:
        """Load the model. Raises RequestError if it cannot be loaded, or does not suit the options."""
        self._source = source
        self._options = options
        self._scratch = scratch
        self._device = options.provider or "cpu"
        self._model, self._form = self._load()
        self._is_decoder = self._form.has_cache
        self._steps = self._work()

    def run(self) -> Report:
        usual_targets = DECODER_TARGETS if self._is_decoder else TARGETS
        reports = []
        entries = []
        for target in several(self._options.target) or usual_targets:
            report, entry = self._ours(target)
            reports.append(report)
            entries.append(entry)
        entries.insert(0, self._stock())

        report = combined(reports)
        # What each export changed is told by `backbone`.
        report.changed = []
        report.ropes = []
        report.notes = list(dict.fromkeys(report.notes))
        for label, step in self._steps.items():
            report.timings += self._race(entries, f"{self._model.name}, {label}", step)
        return report

    def _load(self) -> tuple[Backbone, Form]:
        """Return the model and its graph's form: with a KV cache, if `backbone --cache` takes it."""
        model = load_backbone(self._source, self._options.part)
        if isinstance(model.inputs, Tokens) and model.takes("cache"):
            with suppress(UnsupportedError):  # It is timed on prompts alone.
                decoder = load_backbone(self._source, self._options.part, {"logits": None})
                return decoder, cached_form(decoder, size=None, past=None)
        return model, plain_form(model, size=None)

    def _work(self) -> dict[str, Step]:
        """Return the steps to time, by their labels."""
        inputs = self._model.inputs
        asked = FixedSizes.of(self._options).model_size()
        if asked:
            require_sizes_suit([asked], inputs.grid)
            require_whole_blocks(asked, getattr(inputs, "merge", 1))
        if inputs.grid:
            sizes = [asked] if asked else [Size(height * width, (height, width)) for height, width in GRIDS]
            return {str(size): Step(size) for size in sizes}

        context = self._model.context or math.inf
        size = asked or Size(int(min(LENGTH, context - self._is_decoder)))
        if size.tokens + self._is_decoder > context:
            raise RequestError(f"The model's context is {context:,} tokens.", "Give a shorter --length.")
        steps = {str(size): Step(size)}
        if self._is_decoder:
            steps[f"1 token after {size.tokens:,}"] = Step(Size(1), past=size.tokens)
        return steps

    def _ours(self, target: str) -> tuple[Report, _Entry]:
        options = self._options
        request = BackboneRequest.of(
            BackboneOptions(
                self._source,
                target=target,
                cache=self._is_decoder,
                dtype=options.dtype,
                provider=options.provider,
                part=options.part,
            )
        )
        report, export = BackboneJob(request, self._new_folder()).export_and_verify()
        if export is None or not report.passed:
            return report, _Entry(target, remark="failed verification")
        return report, _Entry(target, export.file, f"{len(export.file.model.graph):,} nodes")

    def _stock(self) -> _Entry:
        stage("Making the stock export")
        dtype = parse_dtype(self._options.dtype)
        try:
            file = write_stock_export(self._model, self._form, dtype, self._new_folder())
        except torch.onnx.OnnxExporterError as error:
            return _Entry(STOCK, remark=f"it does not export. {root_cause(error)}")
        file = file.fed_by(ModelInputs(self._model, file.model, []).feeder)
        return _Entry(STOCK, file, f"{len(file.model.graph):,} nodes")

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _race(self, entries: Sequence[_Entry], work: str, step: Step) -> Iterator[Timing]:
        stage(f"Timing {work}")
        runners = {}
        first_outputs = {}
        memory = {}
        remarks = {entry.name: entry.remark for entry in entries}
        for entry in entries:
            if entry.file is None:
                continue
            assert isinstance(entry.file.content, Path)
            feeds, shared = entry.inputs(step)
            try:
                session = timed_session(entry.file.content, self._device, self._options.threads)
                [first_outputs[entry.name]] = session.run([session.get_outputs()[0].name], feeds)
            except Exception as error:  # onnxruntime's errors share no narrower base.
                remarks[entry.name] = f"it does not run. {summary(error)}"
                continue
            runners[entry.name] = bound(session, feeds, self._device, shared)
            memory[entry.name] = peak_bytes(entry.file.content, feeds, self._device, shared)

        if len(first_outputs) > 1 and STOCK in first_outputs and not _agree(*first_outputs.values()):
            remarks[STOCK] += ", and its numbers are wrong here"
        medians = median_seconds(runners, self._options.seconds, MIN_ROUNDS)
        for name, remark in remarks.items():
            median = medians.get(name)
            speedup = medians[STOCK] / median if median and STOCK in medians else None
            yield Timing(work, name, median, speedup, remark, memory.get(name))


def _agree(stock: np.ndarray, verified: np.ndarray, *_: np.ndarray) -> bool:
    if stock.shape != verified.shape:
        return False
    expected = verified.astype(np.float32)
    return bool(np.linalg.norm(stock - expected) <= LARGEST_DIFFERENCE * np.linalg.norm(expected))
