"""The unpatched PyTorch model, run eagerly, as the reference for a whole file's outputs."""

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
# A router's budget is divided by, so it must not be 0.
MIN_ROUTER_BUDGET = 1e-30


class EagerReference(Reference):
    """Runs the model beside the file, step by step, and compares their outputs."""

    name = EAGER

    def __init__(
        self,
        backbone: Backbone,
        inputs: ModelInputs,
        units: Mapping[str, float],
        quantized: set[str],
        context: remedies.Context,
    ) -> None:
        """Prepare to compare a file with this model.

        Args:
            backbone: The model.
            inputs: Makes the inputs of both the file and the model.
            units: The unit roundoff behind each of the file's outputs.
            quantized: The outputs that are measured into `powers`, and not judged.
            context: What is known of the file already, which decides the remedy for a mismatch.
        """
        self._backbone = backbone
        self._inputs = inputs
        self._units = units
        self._quantized = quantized
        self._signature = inputs.feeder.signature
        self._footprint = Footprint(backbone)
        self._unread_presents = unread_presents(self._signature)
        self._outputs = [
            info
            for info in self._signature.outputs
            if info.role == Role.OUTPUT or info.name in self._unread_presents
        ]
        self._context = context
        if all(info.name in quantized for info in self._outputs):
            # Nothing is judged, so the report must not name this reference as compared.
            self.name = ""
        # For each quantized output and case: the summed squares of the model's values, and of the errors.
        self.powers: dict[str, dict[str, np.ndarray]] = {}
        self._case_label = ""
        self._matches: dict[str, Match] = {}
        self._matches_are_final = False
        # The outputs that were compared with nothing at the last step.
        self.unmatched: list[str] = []
        # Whether the file has every result of the model, so that none of those can be a wrong one of them.
        self.has_all_results = False
        # The model's and the file's values of each output, on the user's own inputs.
        self.on_example: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        # The control sets this, and the expected values then come from a model that runs under it.
        self.change: Change | None = None

    def begin(self, scenario: Scenario) -> Sequence[Step]:
        self._require_runnable(scenario)
        self._case_label = scenario.label
        self._restart()
        return scenario.steps

    def _require_runnable(self, scenario: Scenario) -> None:
        """Raise if the scenario is past the file's range, too large, or refused by the model's inputs."""
        last_step = scenario.steps[-1]
        last_position = self._signature.last_position
        if last_position is not None and scenario.length > last_position + 1 and scenario.asked:
            raise NotRunError(f"the file takes positions up to {last_position}")

        if not all(map(self._footprint.fits_in_memory, scenario.steps)):
            cause = None if last_step.past else self._footprint.limit_at(last_step.size)
            if cause:
                raise ModelLimitError(does_not_run(cause))
            raise NotRunError("it would not fit in memory")

        if last_step.past and last_step.total > MAX_UNASKED_TOKENS and not scenario.asked:
            raise NotRunError(
                f"more than {MAX_UNASKED_TOKENS:,} tokens are run only if --length asks for them"
            )

        try:
            self._inputs.feeder.given(scenario.steps[0])
        except InputsError as error:
            raise ModelRaisedError(error.cause, rejects_input=True) from error

    def _restart(self) -> None:
        self._runs = ModelRuns(self._backbone, keeps_cache=bool(self._signature.cache))

    def margins(self, step: Step, feeds: Arrays, outputs: Arrays) -> list[Margin]:
        """Compare one step. A file that takes no mask may match the model either with a mask or without."""
        model_step = self._inputs.model_step(step, feeds)
        margins = self._compare_step(model_step, outputs)
        if all(margin.passed for margin in margins):
            return margins

        unmasked_step = self._inputs.without_mask(model_step)
        if unmasked_step is not None:
            self._restart()
            unmasked_margins = self._compare_step(unmasked_step, outputs)
            if all(margin.passed for margin in unmasked_margins):
                return unmasked_margins
        return margins

    def _compare_step(self, model_step: ModelStep, outputs: Arrays) -> list[Margin]:
        """Run the model one step further, and return the margins of the routers and of the outputs."""
        step = model_step.step
        self._runs.advance(model_step, routes_in(outputs))

        # Shapes can coincide at one token, so the first larger step decides for good.
        if not self._matches_are_final:
            self._matches = match_outputs(self._outputs, outputs, self._runs.clean.outputs)
            self._matches_are_final = step.size.tokens > 1

        by_output = {
            info.name: self._output_margin(info.name, outputs[info.name], step) for info in self._outputs
        }
        self.unmatched = [
            name for name, margin in by_output.items() if margin is None and name not in self.powers
        ]
        matched_names = {match.model_name for match in self._matches.values()}
        self.has_all_results = matched_names.issuperset(result_names(self._runs.clean.outputs))

        routing_margins = [] if self._quantized else list(self._routing_margins())
        output_margins = [margin for margin in by_output.values() if margin is not None]
        return routing_margins + output_margins

    def _output_margin(self, name: str, actual: np.ndarray, step: Step) -> Margin | None:
        """Compare one output. Return None if the model has no counterpart, or if it is only measured."""
        match = self._matches.get(name)
        runs = self._runs
        unit = self._units[name]
        if match is None and name not in self._unread_presents:
            return None

        def values_in(run: Run) -> np.ndarray | None:
            if match:
                return match.values_in(run.outputs, actual.ndim)
            return expected_present(run.decoder, self._unread_presents[name], step, actual)

        clean = values_in(runs.clean)
        if clean is None:
            return None
        if clean.shape != actual.shape:
            counterpart = f"{match.model_name if match else 'cache'} {list(clean.shape)}"
            message = f"At {step.size}, {name} is {list(actual.shape)}, and the model's {counterpart}."
            raise WrongOutputError(finding(codes.INTERFACE, message, remedy=remedies.OTHER_OUTPUT))

        if step.given:
            self.on_example[name] = clean, actual
        expected = values_in(runs.changed("control", self.change)) if self.change else clean
        assert expected is not None
        counted_tokens = _counted_tokens(step, match)

        if name in self._quantized:
            by_case = self.powers.setdefault(name, {})
            powers = Expected(EAGER, name, clean, unit, counted_tokens).powers(actual)
            by_case[self._case_label] = by_case.get(self._case_label, 0) + powers
            return None

        noise = (values_in(runs.noisy(unit, draw)) - clean for draw in range(DRAWS))
        return Expected(EAGER, name, expected, unit, counted_tokens).margin(actual, noise)

    def _routing_margins(self) -> Iterator[Margin]:
        """Yield a margin for each router at which the file chose other experts than the model would.

        A choice that was taken from the file must be a tie: within the noise of the router's scores.
        """
        unit = max(self._units.values())
        for index, route in enumerate(self._runs.clean.routes):
            if route.shortfall > 0:
                margin = Margin(EAGER, route.shortfall, where=f"the score of router {index}'s choice")
                for draw in range(DRAWS):
                    noisy_scores = self._runs.noisy(unit, draw).routes[index].scores
                    noise = (noisy_scores - route.scores).nan_to_num().abs().max()
                    budget = max(margin.budget, NOISE_MULTIPLE * float(noise), MIN_ROUTER_BUDGET)
                    margin = replace(margin, budget=budget, share=route.shortfall / budget)
                    if margin.passed:
                        break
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


def _counted_tokens(step: Step, match: Match | None) -> np.ndarray | None:
    """Return which of an output's tokens are not padding, as `[batch, tokens]`, or None if all count."""
    if step.mask is None or match is None:
        return None
    new_tokens = step.mask[:, step.past :]
    return new_tokens[:, -1:] if match.last_token else new_tokens
