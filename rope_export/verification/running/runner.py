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
    Fp16OverflowError,
    ModelLimitError,
    ModelRaisedError,
    NotRunError,
    RunError,
)
from rope_export.core.margins import Margin
from rope_export.core.packing import Packing
from rope_export.core.scenarios import MOST_CACHED_TOKENS, Scenario, Step
from rope_export.core.sizes import counted
from rope_export.core.trial_sizes import COMPILER_EXAMPLE_PASTS, COMPILER_EXAMPLES
from rope_export.onnx_files.interface.cache import Cache
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.runtimes.providers import Provider
from rope_export.runtimes.session import Content, PackedSession, Session
from rope_export.system.stages import progress, stage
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
# NumPy gives bf16 the kind "V".
FLOAT_KINDS = "fV"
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
        self._reported_keys = set[str]()
        # The graph did not run, or gave NaN.
        self._run_faults: list[Finding] = []
        # Its numbers were wrong.
        self._mismatches: list[Finding] = []
        # A case that had to run did not.
        self._gaps: list[Finding] = []
        self._steps_run: list[Step] = []
        self._steps_compared: list[Step] = []

    def open(self, content: Content, provider: Provider, stack: ExitStack, packing: Packing | None) -> None:
        """Load the graph on the provider until `stack` closes. A failure to load becomes a finding."""
        tool_run = ToolRun(provider.name, provider.tool, "failed", provider.chip, self.subject.title)
        self.is_idle = provider.compiles_only and not provider.stand_in
        try:
            examples = _compiler_examples(self.feeder, packing) if provider.needs_examples else ()
            session = stack.enter_context(provider.open(content, examples))
            tool_run = replace(tool_run, status="ran", left_on_cpu=tuple(session.left_on_cpu))
            if provider.compiles_only:
                source = "the fp16 emulation" if provider.fp16_only else "the CPU"
                tool_run = replace(tool_run, status="compiled", remark=f"the numbers are those of {source}")
                self.cases.append(CaseResult(self.subject, "any", "passed", reason="compiled"))

            if provider.stand_in:
                session = stack.enter_context(provider.stand_in.open(content))
            self.session = session
            session.limit_loops(self._model)
            if packing:
                self.session = PackedSession(session, packing)
        except RunError as error:
            self._report(self._run_faults, self._error_finding(error, "The runtime cannot load it"))
        if provider.tool:
            self.tools.append(tool_run)

    def run(self, scenarios: Sequence[Scenario], references: Sequence[Reference]) -> list[Scenario]:
        """Run each scenario against each reference, and return the scenarios that passed.

        Every case is listed, but only the first finding of each kind is kept.
        """
        if self.is_idle:
            return []
        if self.subject.graph == "model":
            stage(f"Running {counted(len(scenarios), 'case')} on {self.subject.provider}")
        cases = []
        for number, scenario in enumerate(scenarios, start=1):
            with progress("case", number, len(scenarios)):
                cases.append(self._run_case(scenario, references))
        self.cases += cases
        if not self.has_failed:
            self._report_unused_references(cases, references)
        return [scenario for scenario, case in zip(scenarios, cases, strict=True) if case.status == "passed"]

    def _report_unused_references(self, cases: Sequence[CaseResult], references: Sequence[Reference]) -> None:
        compared_names = set[str]()
        for case in cases:
            compared_names.update(margin.against for margin in case.comparisons)
        for reference in references:
            if reference.name and reference.name not in compared_names:
                message = f"Nothing was compared with {reference.name}."
                self._report(self._gaps, finding(codes.NOTHING_COMPARED, message))

    @property
    def has_failed(self) -> bool:
        return bool(self._run_faults or self._mismatches)

    @property
    def compared_a_cached_step(self) -> bool:
        return any(step.past for step in self._steps_compared)

    def observed(self, runs: Claim, compared: Sequence[Claim] = ()) -> Observations:
        """Return what the cases show.

        Args:
            runs: The claim that the graph runs.
            compared: The claims about its numbers. A mismatch fails the first, or `runs` if there is none.
        """
        observed = Observations(cases=self.cases, tools=self.tools)
        numbers_claim = compared[0] if compared else runs
        run_coverage = self._coverage(runs, self._steps_run)
        compared_coverage = self._coverage(numbers_claim, self._steps_compared)
        observed.outcomes += [Failed(runs, fault, run_coverage) for fault in self._run_faults]
        observed.outcomes += [
            Failed(numbers_claim, mismatch, compared_coverage) for mismatch in self._mismatches
        ]
        observed.outcomes += [Unknown(numbers_claim, SIZE_NOT_RUN, gap) for gap in self._gaps]

        has_compiled = self.is_idle and any(tool_run.status == "compiled" for tool_run in self.tools)
        has_failed_to_run = self._run_faults or (self._mismatches and not compared)
        if (self._steps_run or has_compiled) and not has_failed_to_run:
            observed.outcomes.append(Passed(runs, run_coverage))
        if self._steps_compared and not self.has_failed:
            for claim in compared:
                observed.outcomes.append(Passed(claim, self._coverage(claim, self._steps_compared)))
        return observed

    def _coverage(self, claim: Claim, steps: Sequence[Step]) -> Coverage | None:
        """Return how far the steps reach, or None if the claim is no kind of evidence that has a coverage."""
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

    def _run_case(self, scenario: Scenario, references: Sequence[Reference]) -> CaseResult:
        """Run one scenario, record its findings, and return its result."""
        case = Case(scenario.label)
        try:
            with case.recording_errors():
                self._play(scenario, references, case)
        except WrongOutputError as error:
            case.fail(error.finding.message)
            self._report(self._run_faults if error.is_not_finite else self._mismatches, error.finding)

        if isinstance(case.error, RunError):
            # An overflow, a crash and a fallback each say for themselves what happened.
            is_named = isinstance(case.error, Fp16OverflowError | CrashError | FallbackError)
            when = f"At {scenario.label}" if is_named else f"The graph does not run at {scenario.label}"
            fault = self._error_finding(case.error, when)
            if scenario.is_branch:
                fault = replace(fault, remedy=BRANCH)
            case.fail(fault.message)
            self._report(self._run_faults, fault)
            if isinstance(case.error, CrashError | FallbackError):
                self.session = None
        elif case.error and self.session and _had_to_run(scenario, case.error):
            gap = _untested_finding(scenario, case.error)
            self._report(self._gaps, gap, once_per=scenario.covers or scenario.label)
        return case.result(self.subject)

    def _play(self, scenario: Scenario, references: Sequence[Reference], case: Case) -> None:
        if self.session is None:
            raise NotRunError("the runtime could not load the file, or was lost")
        signature = self.feeder.signature
        if signature.decodes and signature.capacity and scenario.steps[-1].total > signature.capacity:
            raise NotRunError(f"the file's cache holds {signature.capacity:,} tokens")
        if scenario.is_too_long and self.subject.graph == "model":
            raise NotRunError(
                f"more than {MOST_CACHED_TOKENS:,} tokens are run only if --length asks for them"
            )

        if scenario.invalid:
            case.reason = self._require_refusal(scenario)
            return
        for reference in references:
            self._run_and_compare(scenario, reference, case)
        if case.margin is None:
            case.reason = "ran; no numbers were compared"

    def _run_and_compare(self, scenario: Scenario, reference: Reference, case: Case) -> None:
        """Run the steps, feeding each present back as the next past. Raise the first wrong output."""
        cache = Cache(self.feeder.signature)
        ran: list[Step] = []
        compared: list[Step] = []
        failure: WrongOutputError | None = None
        steps = reference.begin(scenario)
        for number, step in enumerate(steps, start=1):
            feeds = reference.inputs(step, self.feeder.feeds(step, cache))
            if not step.skipped:
                with progress("step", number, len(steps)):
                    outputs = self._outputs(step, feeds, reference)
                    margins = reference.margins(step, feeds, outputs)
                ran.append(step)
                if margins:
                    compared.append(step)
                for margin in margins:
                    case.add_margin(margin)
                failure = failure or self._wrong_output(scenario, step, reference, outputs, margins)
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
        """Run one step. The graph is not blamed for a lack of memory, or where the reference fails too."""
        assert self.session is not None
        try:
            return self.session.run(feeds)
        except RunError as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise NotRunError("it does not fit in memory") from error
            if type(error) is RunError:
                reference.confirm_runs(step, feeds)
            raise

    def _wrong_output(
        self, scenario: Scenario, step: Step, reference: Reference, outputs: Arrays, margins: list[Margin]
    ) -> WrongOutputError | None:
        """Return the error for an output that holds NaN or Inf or is over its budget, if there is one."""
        unspecified = self.feeder.signature.unspecified_presents
        for name, array in outputs.items():
            if array.dtype.kind not in FLOAT_KINDS or name in unspecified or np.isfinite(array).all():
                continue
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

    def _require_refusal(self, scenario: Scenario) -> str:
        """Say how the graph refuses an invalid input. Raise WrongOutputError if it returns numbers."""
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

    def _report(self, findings: list[Finding], new_finding: Finding, once_per: str = "") -> None:
        """Add a finding to the list, unless one with its code and `once_per` was reported before."""
        key = f"{new_finding.code} {once_per}"
        if key in self._reported_keys:
            return
        self._reported_keys.add(key)
        if self.subject.provider != "cpu":
            new_finding = replace(new_finding, message=f"On {self.subject.provider}: {new_finding.message}")
        findings.append(new_finding)

    def _error_finding(self, error: RunError, when: str) -> Finding:
        """Return a finding with the node that the runtime's message names, and a remedy to suit it."""
        fault = run_finding(error, when)
        if fault.node:
            return fault
        message = str(error)
        if OTHER_PROVIDER.search(message):
            fault = replace(fault, remedy=MADE_FOR_ANOTHER)

        node = self._node_named_in(message)
        if node is None:
            return fault
        fault = at_node(fault, node)
        if OUT_OF_BOUNDS.search(message):
            return replace(fault, remedy=SHORT_TABLE)
        if node.op_type == "RotaryEmbedding" and "batch" in when:
            return replace(fault, remedy=BATCH_1_TABLES)
        return fault

    def _node_named_in(self, message: str) -> ir.Node | None:
        for groups in NAMED_NODE.findall(message):
            for name in groups:
                if name in self._nodes:
                    return self._nodes[name]
        return None


def _compiler_examples(feeder: Feeder, packing: Packing | None) -> list[Arrays]:
    """Return example inputs for a compiler that needs them."""
    signature = feeder.signature
    sizes = COMPILER_EXAMPLES.of(signature.two_dimensional)
    if packing:
        steps = [Step(packing.fitted(signature.fitted(size))) for size in sizes]
        return [packing.packed(feeder.feeds(step)) for step in steps]

    pasts = COMPILER_EXAMPLE_PASTS if signature.decodes and not signature.fixed("past") else (0, 0)
    return [
        feeder.feeds(Step(signature.fitted(size), past=past)) for size, past in zip(sizes, pasts, strict=True)
    ]


def _had_to_run(scenario: Scenario, error: NotRunError) -> bool:
    """Tell whether a scenario that was not run leaves a gap in the evidence."""
    if scenario.asked:
        return True
    if not scenario.covers or isinstance(error, ModelLimitError):
        return False
    # A condition whose other side only turns the input down is the model's own check, and no branch.
    return not (scenario.is_branch and isinstance(error, ModelRaisedError) and error.rejects_input)


def _untested_finding(scenario: Scenario, error: NotRunError) -> Finding:
    if scenario.asked:
        message = f"{scenario.label} was asked for, and was not run: {str(error).rstrip('.')}."
        remedy = "Ask for a size that the model and the file take, and that fits in this machine's memory."
        if scenario.steps[0].size.grid:
            remedy += " --grid counts patches, and --image-size pixels."
        return finding(codes.UNTESTED_RANGE, message, remedy=remedy)

    message = f"{scenario.covers} was not compared at {scenario.label}: {str(error).rstrip('.')}."
    gap = finding(codes.UNTESTED_RANGE, message)
    if "memory" in str(error):
        return replace(gap, remedy=f"Use a larger machine. {gap.remedy}")
    return gap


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
