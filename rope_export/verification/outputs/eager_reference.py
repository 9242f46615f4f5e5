"""The unpatched eager model as a reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rope_export.backbones.inputs import InputsError
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.decoding import ModelStep
from rope_export.backbones.reference.footprint import Footprint
from rope_export.backbones.reference.runs import Change, ModelRuns, Run, does_not_run
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import ModelLimitError, ModelRaisedError, NotRunError
from rope_export.core.margins import Margin
from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import counted
from rope_export.onnx_files.interface.cache import Cache
from rope_export.onnx_files.interface.signature import Role
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding
from rope_export.verification import remedies
from rope_export.verification.outputs.budget import DRAWS, NOISE_MULTIPLE, Expected
from rope_export.verification.outputs.matching import Match, match_outputs, result_names
from rope_export.verification.outputs.model_cache import expected_present, hand_over, unread_presents
from rope_export.verification.outputs.model_inputs import ModelInputs
from rope_export.verification.outputs.routers import routes_in
from rope_export.verification.running.reference import Reference, WrongOutputError

EAGER = "eager PyTorch"
# Past this, a scenario that nobody asked for would take hours on a CPU.
MAX_UNASKED_TOKENS = 2**15


class EagerReference(Reference):
    name = EAGER

    def __init__(
        self,
        backbone: Backbone,
        inputs: ModelInputs,
        units: Mapping[str, float],
        quantized: set[str],
        context: remedies.Context,
    ) -> None:
        """`units` has the roundoff behind each output. Those that are `quantized` are measured, and not
        judged.
        """
        self._backbone = backbone
        self._inputs = inputs
        self._units = units
        self._quantized = quantized
        self._signature = inputs.feeder.signature
        self._footprint = Footprint(backbone)
        self._unread = unread_presents(self._signature)
        self._outputs = [
            i for i in self._signature.outputs if i.role == Role.OUTPUT or i.name in self._unread
        ]
        self._context = context
        if all(info.name in quantized for info in self._outputs):
            self.name = ""
        # For each quantized output and case: the summed squares of the model's values, and of the errors.
        self.powers: dict[str, dict[str, np.ndarray]] = {}
        self._case = ""
        self._matches: dict[str, Match] = {}
        self._settled = False
        # The outputs that were compared with nothing at the last step.
        self.unmatched: list[str] = []
        # Whether the file has every result of the model, so that none of those can be a wrong one of them.
        self.has_all_results = False
        # For the control: the expected values then come from a model that runs under this.
        self.change: Change | None = None

    def begin(self, scenario: Scenario) -> Sequence[Step]:
        last = scenario.steps[-1]
        recorded = self._signature.last_position
        if recorded is not None and scenario.length > recorded + 1 and scenario.asked:
            raise NotRunError(f"the file takes positions up to {recorded}")
        if not all(map(self._footprint.fits_in_memory, scenario.steps)):
            if not last.past and (cause := self._footprint.limit_at(last.size)):
                raise ModelLimitError(does_not_run(cause))
            raise NotRunError("it would not fit in memory")
        if last.past and last.total > MAX_UNASKED_TOKENS and not scenario.asked:
            raise NotRunError(
                f"more than {MAX_UNASKED_TOKENS:,} tokens are run only if --length asks for them"
            )
        try:
            self._inputs.feeder.given(scenario.steps[0])
        except InputsError as error:
            raise ModelRaisedError(error.cause, rejects_input=True) from error
        self._case = scenario.label
        self._restart()
        return scenario.steps

    def _restart(self) -> None:
        self._runs = ModelRuns(self._backbone, keeps_cache=bool(self._signature.cache))

    def margins(self, step: Step, feeds: Arrays, outputs: Arrays) -> list[Margin]:
        given = self._inputs.model_step(step, feeds)
        margins = self._margins(given, outputs)
        if not all(margin.passed for margin in margins) and (other := self._inputs.without_mask(given)):
            self._restart()
            others = self._margins(other, outputs)
            if all(margin.passed for margin in others):
                return others
        return margins

    def _margins(self, given: ModelStep, outputs: Arrays) -> list[Margin]:
        self._runs.advance(given, routes_in(outputs))
        # Shapes can coincide at one token, so the first larger step decides for good.
        if not self._settled:
            self._matches = match_outputs(self._outputs, outputs, self._runs.clean.outputs)
            self._settled = given.step.size.tokens > 1
        margins = {
            info.name: self._margin(info.name, outputs[info.name], given.step) for info in self._outputs
        }
        self.unmatched = [
            name for name, margin in margins.items() if margin is None and name not in self.powers
        ]
        matched = {match.model_name for match in self._matches.values()}
        self.has_all_results = matched.issuperset(result_names(self._runs.clean.outputs))
        return [*(self._routing_margins() if not self._quantized else ()), *filter(None, margins.values())]

    def _margin(self, name: str, actual: np.ndarray, step: Step) -> Margin | None:
        match = self._matches.get(name)
        runs = self._runs
        unit = self._units[name]
        if match is None and name not in self._unread:
            return None

        def values(run: Run) -> np.ndarray | None:
            if match:
                return match.of(run.outputs, actual.ndim)
            return expected_present(run.decoder, self._unread[name], step, actual)

        if (clean := values(runs.clean)) is None:
            return None
        if clean.shape != actual.shape:
            theirs = f"{match.model_name if match else 'cache'} {list(clean.shape)}"
            message = f"At {step.size}, {name} is {list(actual.shape)}, and the model's {theirs}."
            raise WrongOutputError(finding(codes.INTERFACE, message, remedy=remedies.OTHER_OUTPUT))
        shown = values(runs.changed("control", self.change)) if self.change else clean
        assert shown is not None
        real = None if step.mask is None or match is None else step.mask[:, step.past :]
        if real is not None and match and match.last_token:
            real = real[:, -1:]
        if name in self._quantized:
            cases = self.powers.setdefault(name, {})
            powers = Expected(EAGER, name, clean, unit, real).powers
            cases[self._case] = cases.get(self._case, 0) + powers(actual)
            return None
        noise = (values(runs.noisy(unit, draw)) - clean for draw in range(DRAWS))
        return Expected(EAGER, name, shown, unit, real).margin(actual, noise)

    def _routing_margins(self) -> Iterator[Margin]:
        """A choice that was taken from the file must be a tie: within the noise of the router's scores."""
        unit = max(self._units.values())
        for index, route in enumerate(self._runs.clean.routes):
            margin = Margin(EAGER, route.shortfall, where=f"the score of router {index}'s choice")
            if route.shortfall > 0:
                for draw in range(DRAWS):
                    noise = (
                        (self._runs.noisy(unit, draw).routes[index].scores - route.scores)
                        .nan_to_num()
                        .abs()
                        .max()
                    )
                    budget = max(margin.budget, NOISE_MULTIPLE * float(noise), 1e-30)
                    if (margin := replace(margin, budget=budget, share=route.shortfall / budget)).passed:
                        break
            if route.shortfall > 0:
                yield margin

    def confirm_runs(self, step: Step, feeds: Arrays) -> None:
        try:
            self._runs.advance(self._inputs.model_step(step, feeds))
        except ModelRaisedError as error:
            # Both sides stop here, so neither gives numbers that could be wrong.
            raise ModelLimitError(str(error)) from error

    def fill(self, cache: Cache, step: Step, feeds: Arrays) -> None:
        if step.skipped:
            self._runs.advance(self._inputs.model_step(step, feeds))
        hand_over(self._runs.clean.decoder, self._signature, cache, step, feeds)

    def excuses_infinity(self, name: str) -> bool:
        match = self._matches.get(name)
        return match is not None and bool(np.isinf(self._runs.clean.outputs[match.model_name]).any())

    def mismatch(self, scenario: Scenario, step: Step, margin: Margin) -> Finding:
        remedy = remedies.remedy(scenario, step, self._signature, self._context)
        where = f", after {counted(step.past, 'token')}" if step.past else ""
        return finding(
            codes.MISMATCH,
            f"The smallest size that fails is {scenario.label}{where}: {margin}.",
            remedy=remedy,
        )
