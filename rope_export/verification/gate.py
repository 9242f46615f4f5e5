"""A file against the unpatched eager model, with a control that shows the comparison can see RoPE."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from rope_export.backbones.disturbance import broken_rope, rounding_noise
from rope_export.backbones.eager import MAIN_OUTPUT, Backbone
from rope_export.core import codes
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError, summary
from rope_export.core.findings import Finding, finding
from rope_export.core.margins import Margin
from rope_export.core.results import Report
from rope_export.core.sizes import Size
from rope_export.onnx_files.feeding import Probe
from rope_export.verification.model_sweep import Pairing
from rope_export.verification.running import FileRunner
from rope_export.verification.whole_model import Expected

EAGER = "eager PyTorch"
# What the control multiplies RoPE's angles by, mildest first. It must notice the last at least.
CONTROLS = {0.999: "0.1%", 0.99: "1%", 0.9: "10%", 0.5: "half"}
MAX_CONTROL_TOKENS = 300
MEND = (
    "Compare the sizes that fail with those that pass: a size, a threshold or a setting was baked in, which "
    "the file alone cannot mend. Export the model again with `rope-export backbone`."
)
SAME_OUTPUT = "Check that this is the file's model. For another output, wrap it in file.py:function."

# For each of the file's outputs that the model has too: the model's name for it, and its values.
Expectations = dict[str, tuple[str, Expected]]


@dataclass(frozen=True)
class _Comparison:
    probe: Probe
    feeds: Arrays
    expected: Expectations
    actual: Arrays


class Gate:
    def __init__(self, backbone: Backbone, model: ir.Model, runner: FileRunner, unit: float) -> None:
        self._backbone, self._runner, self._unit = backbone, runner, unit
        self._pairing = Pairing(backbone, model)
        self._outputs = [str(value.name) for value in model.graph.outputs]

    def run(
        self,
        report: Report,
        sizes: Sequence[Size],
        doubtful: Sequence[Size] = (),
        patched: bool = False,
    ) -> None:
        """`doubtful` sizes must be compared. So must thresholds, unless `patch` probed both sides."""
        subject = self._runner.subject
        report.notes += self._backbone.notes
        if (last := self._pairing.feeder.last_position) is not None:
            report.notes.append(f"The file takes positions up to {last}.")
        for name in self._pairing.dropped:
            report.add_finding(subject, finding(codes.DROPPED_INPUT, f"The file has no input {name}."))
        control, probes, compared = None, self._pairing.probes(sizes, doubtful), []
        for probe in probes:
            if (comparison := self._compare(probe)) is None:
                continue
            compared.append(probe)
            if control is None or (not probe.first_position and probe.size.tokens <= MAX_CONTROL_TOKENS):
                control = comparison
            # A long case's outputs must not stay in memory while the next one runs.
            del comparison
        report.require_comparison(subject, EAGER)
        for found in self._untested_thresholds(probes, compared):
            report.add_finding(subject, replace(found, severity="warning") if patched else found)
        for probe in (probe for probe in probes if probe.size in doubtful and probe not in compared):
            message = f"The model takes another Python branch at {probe}, where nothing was compared."
            report.add_finding(subject, finding(codes.UNTESTED_RANGE, message))
        if control and all(case.status != "failed" for case in report.cases):
            self._control(report, control)
        if control and (skipped := [name for name in self._outputs if name not in control.expected]):
            report.notes.append(
                f"Outputs that were not compared: {', '.join(skipped[:6])}{', ...' * (len(skipped) > 6)}."
            )

    def _compare(self, probe: Probe) -> _Comparison | None:
        """Records the case. None if no numbers were compared."""
        ledger = self._runner.ledger
        if not self._pairing.fits_in_memory(probe.size):
            ledger.not_run(probe, "it would not fit in memory")
            return None
        for_file, for_model = self._pairing.feeds(probe)
        try:
            expected = self._expected(for_model)
        except RequestError:
            raise
        except Exception as error:  # a model raises whatever its code does
            ledger.not_run(probe, f"the eager model does not run there. {summary(error)[:200]}")
            return None
        if (actual := self._runner.run(probe, for_file)) is None:
            return None
        for ours, (theirs, each) in expected.items():
            if each.values.shape != actual[ours].shape:
                shapes = f"{list(actual[ours].shape)}, and the model's {theirs} {list(each.values.shape)}"
                message = f"At {probe}, {ours} is {shapes}."
                ledger.failed(probe, finding(codes.INTERFACE, message, remedy=SAME_OUTPUT))
                return None
        margins = self._margins(expected, actual)
        if probe.gaps and not all(margin.passed for margin in margins.values()):
            # Given no mask, transformers takes a gap in the positions for the start of another sequence.
            unmasked = self._margins(self._expected(self._pairing.without_added_mask(for_model)), actual)
            margins = unmasked if all(margin.passed for margin in unmasked.values()) else margins
        ledger.compared(probe, margins, MEND)
        return _Comparison(probe, for_model, expected, {name: actual[name] for name in expected})

    def _untested_thresholds(self, probes: list[Probe], compared: list[Probe]) -> Iterator[Finding]:
        for threshold in self._backbone.thresholds if compared else ():
            if max(probe.end for probe in compared) <= threshold < max(probe.end for probe in probes):
                yield finding(
                    codes.UNTESTED_RANGE, f"Nothing was compared past the threshold of {threshold}."
                )

    def _margins(self, expected: Expectations, actual: Arrays) -> dict[str, Margin]:
        return {
            name: each.margin(EAGER, name, actual[name], self._unit) for name, (_, each) in expected.items()
        }

    def _expected(self, feeds: Arrays) -> Expectations:
        clean = self._backbone.run(feeds)
        with rounding_noise(self._unit):
            noisy = self._backbone.run(feeds)
        names = {name: name for name in self._outputs if name in clean}
        names = names or {self._outputs[0]: MAIN_OUTPUT if MAIN_OUTPUT in clean else next(iter(clean))}
        counted = self._pairing.real_tokens(feeds)
        return {ours: (name, Expected.of(clean[name], noisy[name], counted)) for ours, name in names.items()}

    def _control(self, report: Report, case: _Comparison) -> None:
        for factor, amount in CONTROLS.items():
            with broken_rope(self._backbone, factor):
                broken = self._backbone.run(case.feeds)
            margins = (
                replace(each, values=broken[name]).margin(EAGER, ours, case.actual[ours], self._unit)
                for ours, (name, each) in case.expected.items()
            )
            if not all(margin.passed for margin in margins):
                report.notes.append(
                    f"Control: at {case.probe}, the comparison notices RoPE's angles changed by {amount}."
                )
                return
        message = f"At {case.probe}, the file also matches an eager model whose RoPE angles are halved."
        report.add_finding(self._runner.subject, finding(codes.BLIND, message))
