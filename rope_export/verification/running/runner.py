"""The one loop: runs a graph through scenarios, holds it to references, and records what became of each."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import get_args

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import (
    CrashError,
    FallbackError,
    ModelLimitError,
    ModelRaisedError,
    NotRunError,
    RunError,
)
from rope_export.core.margins import Margin
from rope_export.core.packing import Packing
from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import counted
from rope_export.core.trial_sizes import COMPILER_EXAMPLE_PASTS, COMPILER_EXAMPLES
from rope_export.onnx_files.interface.cache import Cache
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.runtimes.providers import Provider
from rope_export.runtimes.session import Content, PackedSession, Session
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.coverage import Coverage, Evidence
from rope_export.verdict.findings import Finding, at_node, finding, run_finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import Claim, Failed, Passed, Unknown
from rope_export.verdict.results import CaseResult, Subject, ToolRun
from rope_export.verification.remedies import BRANCH
from rope_export.verification.running.cases import Case
from rope_export.verification.running.reference import Reference, WrongOutputError

OUT_OF_MEMORY = re.compile(r"bad_alloc|bad allocation|Failed to allocate memory")
NAMED_NODE = re.compile(r"Name:'([^']+)'|[Nn]ode(?: name:)? ?[(']([^)']+)[)']|with name '([^']+)'")
OUT_OF_BOUNDS = re.compile(r"out of (data )?(bounds|range)|cache dimension|exceeds", re.IGNORECASE)
OTHER_PROVIDER = re.compile(r"NOT_IMPLEMENTED|\(CPU\)|not supported (on|by) (the )?CPU")
MADE_FOR_ANOTHER = (
    "This provider lacks what the node needs. Choose the --provider that the file was made for."
)
BATCH_1_TABLES = "RotaryEmbedding does not broadcast tables of batch 1. `rope-export fix` expands them."
SHORT_TABLE = (
    "A table ends before that position. Export with longer tables, or say where you stop with --max-position."
)
SIZE_NOT_RUN = "a required size did not run"
NOT_FINITE = "Look for a division by zero, a row of attention with every key masked, or an overflow in fp16."


class Runner:
    """One graph on one provider. Open it with `running`, and take what it saw from `observed`."""

    def __init__(self, model: ir.Model, feeder: Feeder, subject: Subject) -> None:
        self.feeder = feeder
        self.subject = subject
        self.session: Session | None = None
        self.cases: list[CaseResult] = []
        self.tools: list[ToolRun] = []
        # Whether there is nothing to run: a compiler has done all that it can, or cannot take the file.
        self.is_idle = False
        self._nodes = {node.name: node for node in model.graph if node.name}
        self._model = model
        self._reported = set[str]()
        # The graph did not run, or gave NaN; its numbers were wrong; a case that had to run did not.
        self._run_faults: list[Finding] = []
        self._mismatches: list[Finding] = []
        self._gaps: list[Finding] = []
        self._steps_run: list[Step] = []
        self._steps_compared: list[Step] = []

    def open(self, content: Content, provider: Provider, stack: ExitStack, packing: Packing | None) -> None:
        run = ToolRun(provider.name, provider.tool, "failed", provider.chip, self.subject.title)
        self.is_idle = provider.compiles_only and not provider.stand_in
        try:
            examples = _examples(self.feeder, packing) if provider.needs_examples else ()
            session = stack.enter_context(provider.open(content, examples))
            run = replace(run, status="ran", left_on_cpu=tuple(session.left_on_cpu))
            if provider.compiles_only:
                source = "the fp16 emulation" if provider.fp16_only else "the CPU"
                run = replace(run, status="compiled", remark=f"the numbers are those of {source}")
                self.cases.append(CaseResult(self.subject, "any", "passed", reason="compiled"))
            self.session = (
                stack.enter_context(provider.stand_in.open(content)) if provider.stand_in else session
            )
            self.session.limit_loops(self._model)
            self.session = PackedSession(self.session, packing) if packing else self.session
        except RunError as error:
            self._report(self._run_faults, self.located(error, "The runtime cannot load it"))
        if provider.tool:
            self.tools.append(run)

    def run(self, scenarios: Sequence[Scenario], references: Sequence[Reference]) -> list[Scenario]:
        """Return those that passed. The first finding of each kind tells the story; every case is listed."""
        if self.is_idle:
            return []
        if self.subject.graph == "model":
            stage(f"Running {counted(len(scenarios), 'case')} on {self.subject.provider}")
        cases = [self._case(scenario, references) for scenario in scenarios]
        self.cases += cases
        compared = {margin.against for case in cases for margin in case.comparisons}
        for name in (
            reference.name for reference in references if reference.name and reference.name not in compared
        ):
            if not self.has_failed:
                self._report(
                    self._gaps, finding(codes.NOTHING_COMPARED, f"Nothing was compared with {name}.")
                )
        return [scenario for scenario, case in zip(scenarios, cases, strict=True) if case.status == "passed"]

    @property
    def has_failed(self) -> bool:
        return bool(self._run_faults or self._mismatches)

    @property
    def compared_a_cached_step(self) -> bool:
        return any(step.past for step in self._steps_compared)

    def observed(self, runs: Claim, compared: Sequence[Claim] = ()) -> Observations:
        """Say what the cases show: of the claim that the graph runs, and of those about its numbers."""
        observed = Observations(cases=self.cases, tools=self.tools)
        first = compared[0] if compared else runs
        ran = self._coverage(runs, self._steps_run)
        reached = self._coverage(first, self._steps_compared)
        observed.outcomes += [Failed(runs, found, ran) for found in self._run_faults]
        observed.outcomes += [Failed(first, found, reached) for found in self._mismatches]
        observed.outcomes += [Unknown(first, SIZE_NOT_RUN, found) for found in self._gaps]
        has_compiled = self.is_idle and any(run.status == "compiled" for run in self.tools)
        if (self._steps_run or has_compiled) and not self._run_faults and (compared or not self._mismatches):
            observed.outcomes.append(Passed(runs, ran))
        if self._steps_compared and not self.has_failed:
            observed.outcomes += [
                Passed(claim, self._coverage(claim, self._steps_compared)) for claim in compared
            ]
        return observed

    def _coverage(self, claim: Claim, steps: Sequence[Step]) -> Coverage | None:
        for evidence in get_args(Evidence):
            if evidence == claim.name:
                return Coverage.of(self.subject.title, evidence, steps)
        return None

    def trial(self, scenario: Scenario, reference: Reference) -> bool:
        """Tell whether the scenario passes. No case is recorded."""
        try:
            self._run_and_compare(scenario, reference, Case(scenario.label))
        except WrongOutputError:
            return False
        return True

    def _case(self, scenario: Scenario, references: Sequence[Reference]) -> CaseResult:
        case = Case(scenario.label)
        try:
            with case.recording_errors():
                self._play(scenario, references, case)
        except WrongOutputError as error:
            case.fail(error.finding.message)
            self._report(self._run_faults if error.is_not_finite else self._mismatches, error.finding)

        if isinstance(case.error, RunError):
            found = self.located(case.error, f"At {scenario.label}")
            if scenario.is_branch:
                found = replace(found, remedy=BRANCH)
            case.fail(found.message)
            self._report(self._run_faults, found)
            if isinstance(case.error, CrashError | FallbackError):
                self.session = None
        elif case.error and self.session and _had_to_run(scenario, case.error):
            self._report(self._gaps, _untested(scenario, case.error), once=scenario.covers or scenario.label)
        return case.result(self.subject)

    def _play(self, scenario: Scenario, references: Sequence[Reference], case: Case) -> None:
        if self.session is None:
            raise NotRunError("the runtime could not load the file, or was lost")
        signature = self.feeder.signature
        if signature.decodes and signature.capacity and scenario.steps[-1].total > signature.capacity:
            raise NotRunError(f"the file's cache holds {signature.capacity:,} tokens")
        if scenario.invalid:
            case.reason = self._refusal(scenario)
            return
        for reference in references:
            self._run_and_compare(scenario, reference, case)
        if case.margin is None:
            case.reason = "ran; no numbers were compared"

    def _run_and_compare(self, scenario: Scenario, reference: Reference, case: Case) -> None:
        cache = Cache(self.feeder.signature)
        ran: list[Step] = []
        compared: list[Step] = []
        failure: WrongOutputError | None = None
        for step in reference.begin(scenario):
            feeds = reference.inputs(step, self.feeder.feeds(step, cache))
            if not step.skipped:
                outputs = self._outputs(step, feeds, reference)
                margins = reference.margins(step, feeds, outputs)
                ran.append(step)
                if margins:
                    compared.append(step)
                for margin in margins:
                    case.add_margin(margin)
                failure = failure or self._failure(scenario, step, reference, outputs, margins)
                cache.update(step, outputs)
            # Steps that stand alone all run, for the sake of the error's profile.
            if failure and self.feeder.signature.decodes:
                break
            reference.fill(cache, step, feeds)
        self._steps_run += ran
        self._steps_compared += compared
        if failure:
            raise failure

    def _outputs(self, step: Step, feeds: Arrays, reference: Reference) -> Arrays:
        assert self.session is not None
        try:
            return self.session.run(feeds)
        except RunError as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise NotRunError("it does not fit in memory") from error
            if type(error) is RunError:
                reference.confirm_runs(step, feeds)
            raise

    def _failure(
        self, scenario: Scenario, step: Step, reference: Reference, outputs: Arrays, margins: list[Margin]
    ) -> WrongOutputError | None:
        unspecified = self.feeder.signature.unspecified_presents
        for name, array in outputs.items():
            if array.dtype.kind in "fV" and name not in unspecified and not np.isfinite(array).all():
                kind = "NaN" if np.isnan(array).any() else "Inf"
                if kind == "NaN" or not reference.excuses_infinity(name):
                    message = f"At {scenario.label}, {name} holds {kind}."
                    return WrongOutputError(
                        finding(codes.MISMATCH, message, remedy=NOT_FINITE), is_not_finite=True
                    )
        worst = max(margins, key=lambda margin: margin.share, default=None)
        if worst is None or worst.passed:
            return None
        return WrongOutputError(reference.mismatch(scenario, step, worst))

    def _refusal(self, scenario: Scenario) -> str:
        assert self.session is not None
        try:
            outputs = self.session.run(self.feeder.feeds(scenario.steps[0]))
        except (CrashError, FallbackError):
            raise
        except RunError:
            return "refused with an error"
        if self.feeder.signature.is_refusal(outputs):
            return "refused with NaN"
        raise WrongOutputError(finding(codes.UNGUARDED, f"At {scenario.label}, the graph returned numbers."))

    def _report(self, findings: list[Finding], found: Finding, once: str = "") -> None:
        if (key := f"{found.code} {once}") not in self._reported:
            self._reported.add(key)
            if self.subject.provider != "cpu":
                found = replace(found, message=f"On {self.subject.provider}: {found.message}")
            findings.append(found)

    def located(self, error: RunError, when: str) -> Finding:
        """With the node that the runtime's message names, and the remedy for what it says."""
        found = run_finding(error, when)
        if found.node:
            return found
        if OTHER_PROVIDER.search(str(error)):
            found = replace(found, remedy=MADE_FOR_ANOTHER)
        names = (name for groups in NAMED_NODE.findall(str(error)) for name in groups)
        if (node := next((self._nodes[name] for name in names if name in self._nodes), None)) is None:
            return found
        found = at_node(found, node)
        if OUT_OF_BOUNDS.search(str(error)):
            return replace(found, remedy=SHORT_TABLE)
        return (
            replace(found, remedy=BATCH_1_TABLES)
            if node.op_type == "RotaryEmbedding" and "batch" in when
            else found
        )


def _examples(feeder: Feeder, packing: Packing | None) -> list[Arrays]:
    signature = feeder.signature
    sizes = COMPILER_EXAMPLES.of(signature.two_dimensional)
    if packing:
        return [packing.packed(feeder.feeds(Step(packing.fitted(signature.fitted(size))))) for size in sizes]
    pasts = COMPILER_EXAMPLE_PASTS if signature.decodes and not signature.fixed("past") else (0, 0)
    return [
        feeder.feeds(Step(signature.fitted(size), past=past)) for size, past in zip(sizes, pasts, strict=True)
    ]


def _had_to_run(scenario: Scenario, error: NotRunError) -> bool:
    if scenario.asked:
        return True
    if not scenario.covers or isinstance(error, ModelLimitError):
        return False
    # A condition whose other side only turns the input down is the model's own check, and no branch.
    return not (scenario.is_branch and isinstance(error, ModelRaisedError) and error.rejects_input)


def _untested(scenario: Scenario, error: NotRunError) -> Finding:
    if scenario.asked:
        message = f"{scenario.label} was asked for, and was not run: {str(error).rstrip('.')}."
        remedy = "Ask for a size that the model and the file take, and that fits in this machine's memory."
        return finding(codes.UNTESTED_RANGE, message, remedy=remedy)
    found = finding(
        codes.UNTESTED_RANGE,
        f"{scenario.covers} was not compared at {scenario.label}: {str(error).rstrip('.')}.",
    )
    return replace(found, remedy=f"Use a larger machine. {found.remedy}") if "memory" in str(error) else found


@contextmanager
def running(
    file: OnnxFile, provider: Provider, subject: Subject, packing: Packing | None = None
) -> Iterator[Runner]:
    """Load a file that has been written on the provider, and give a runner for it."""
    assert file.content is not None
    runner = Runner(file.model, file.feeder, subject)
    with ExitStack() as stack:
        if provider.static and not file.signature.static:
            runner.is_idle = True
            runner.tools.append(
                ToolRun(provider.name, provider.tool, "not_run", remark="it takes fixed sizes")
            )
        else:
            runner.open(file.content, provider, stack, packing)
        try:
            yield runner
        finally:
            runner.session = None
