"""The one loop: runs a graph through scenarios, holds it to references, and records what became of each."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import CrashError, FallbackError, ModelLimitError, NotRunError, RunError
from rope_export.core.findings import Finding, at_node, finding, run_finding
from rope_export.core.margins import Margin
from rope_export.core.packing import Packing
from rope_export.core.results import CaseResult, Report, Status, Subject, ToolRun
from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import Size, counted
from rope_export.core.stages import stage
from rope_export.onnx_files.cache import Cache
from rope_export.onnx_files.feeding import Feeder
from rope_export.runtimes.providers import Provider
from rope_export.runtimes.session import Content, PackedSession, Session
from rope_export.verification.reference import Reference, WrongOutputError
from rope_export.verification.suspects import BRANCH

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
NOT_FINITE = "Look for a division by zero, a row of attention with every key masked, or an overflow in fp16."
# The ends of the range of shapes that a compiler builds for.
EXAMPLE_GRIDS = (Size(4, (2, 2)), Size(256, (16, 16), batch=2, heads=4, kv_heads=2))
EXAMPLE_LENGTHS, EXAMPLE_PASTS = (Size(1), Size(128, batch=2, heads=4, kv_heads=2)), (0, 64)


class Runner:
    """One graph on one provider. Open it with `running`."""

    def __init__(self, model: ir.Model, feeder: Feeder, subject: Subject, report: Report) -> None:
        self.feeder, self.subject, self.report = feeder, subject, report
        self.session: Session | None = None
        self._nodes = {node.name: node for node in model.graph if node.name}
        self._model = model
        self._told = set[str]()
        # Whether there is nothing to run: a compiler has done all that it can.
        self.is_idle = False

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
                self.report.cases.append(CaseResult(self.subject, "any", "passed", reason="compiled"))
            self.session = (
                stack.enter_context(provider.stand_in.open(content)) if provider.stand_in else session
            )
            self.session.limit_loops(self._model)
            self.session = PackedSession(self.session, packing) if packing else self.session
        except RunError as error:
            self._tell(self.located(error, "The runtime cannot load it"))
        self.report.tools += [run] if provider.tool else []

    def run(self, scenarios: Sequence[Scenario], references: Sequence[Reference]) -> list[Scenario]:
        """Returns those that passed. The first finding of each kind tells the story; every case is listed."""
        if self.is_idle:
            return []
        first = len(self.report.cases)
        if self.subject.graph == "model":
            stage(f"Running {counted(len(scenarios), 'case')} on {self.subject.provider}")
        passed = [each for each in scenarios if self._case(each, references) == "passed"]
        cases = self.report.cases[first:]
        compared = {margin.against for case in cases for margin in case.comparisons}
        if self.session and all(case.status != "failed" for case in cases):
            for name in (each.name for each in references if each.name and each.name not in compared):
                self._tell(finding(codes.NOTHING_COMPARED, f"Nothing was compared with {name}."))
        return passed

    def trial(self, scenario: Scenario, reference: Reference) -> bool:
        """Whether the scenario passes. Nothing is recorded."""
        try:
            self._run_and_compare(scenario, reference, {})
        except WrongOutputError:
            return False
        return True

    def _case(self, scenario: Scenario, references: Sequence[Reference]) -> Status:
        margins: dict[str, Margin] = {}
        status: Status = "passed"
        try:
            if self.session is None:
                raise NotRunError("the runtime could not load the file, or was lost")
            signature = self.feeder.signature
            if signature.decodes and signature.capacity and scenario.steps[-1].total > signature.capacity:
                raise NotRunError(f"the file's cache holds {signature.capacity:,} tokens")
            reason = self._refusal(scenario) if scenario.invalid else ""
            for reference in () if scenario.invalid else references:
                self._run_and_compare(scenario, reference, margins)
            reason = reason or ("" if margins else "ran; no numbers were compared")
        except NotRunError as error:
            status, reason = "not_run", str(error)
            if self.session and (
                scenario.asked or (scenario.covers and not isinstance(error, ModelLimitError))
            ):
                self._tell(_untested(scenario, error), once=scenario.covers or scenario.label)
        except WrongOutputError as error:
            status, reason = "failed", error.finding.message
            self._tell(error.finding)
        except RunError as error:
            found = self.located(error, f"At {scenario.label}")
            found = replace(found, remedy=BRANCH) if scenario.suspect == BRANCH else found
            status, reason = "failed", found.message
            self._tell(found)
            if isinstance(error, CrashError | FallbackError):
                self.session = None
        self.report.cases.append(
            CaseResult(self.subject, scenario.label, status, tuple(margins.values()), reason)
        )
        return status

    def _run_and_compare(self, scenario: Scenario, reference: Reference, worst: dict[str, Margin]) -> None:
        assert self.session is not None
        cache, done = Cache(self.feeder.signature), []
        failure: Finding | None = None
        for step in reference.begin(scenario):
            feeds = reference.inputs(step, self.feeder.feeds(step, cache))
            if not step.skipped:
                try:
                    outputs = self.session.run(feeds)
                except RunError as error:
                    if OUT_OF_MEMORY.search(str(error)):
                        raise NotRunError("it does not fit in memory") from error
                    if type(error) is RunError:
                        reference.confirm_runs(step, feeds)
                    raise
                margins = reference.margins(step, feeds, outputs)
                done.append(step)
                for margin in margins:
                    worst[margin.against] = worst.get(margin.against, margin).worse(margin)
                failure = failure or self._failure(scenario, step, reference, outputs, margins)
                cache.update(step, outputs)
            # Steps that stand alone all run, for the sake of the error's profile.
            if failure and self.feeder.signature.decodes:
                break
            reference.fill(cache, step, feeds)
        for evidence in ("runs", *reference.evidence):
            for step in done:
                self.report.cover(self.subject, evidence).include(step)
        if failure:
            raise WrongOutputError(failure)

    def _failure(
        self, scenario: Scenario, step: Step, reference: Reference, outputs: Arrays, margins: list[Margin]
    ) -> Finding | None:
        unspecified = self.feeder.signature.unspecified_presents
        for name, array in outputs.items():
            if array.dtype.kind in "fV" and name not in unspecified and not np.isfinite(array).all():
                kind = "NaN" if np.isnan(array).any() else "Inf"
                if kind == "NaN" or not reference.excuses_infinity(name):
                    return finding(
                        codes.MISMATCH, f"At {scenario.label}, {name} holds {kind}.", remedy=NOT_FINITE
                    )
        worst = max(margins, key=lambda margin: margin.share, default=None)
        return None if worst is None or worst.passed else reference.mismatch(scenario, step, worst)

    def _refusal(self, scenario: Scenario) -> str:
        assert self.session is not None
        try:
            outputs = self.session.run(self.feeder.feeds(scenario.steps[0]))
        except (CrashError, FallbackError):
            raise
        except RunError:
            return "refused with an error"
        if all(np.isnan(output).any() for output in outputs.values()):
            return "refused with NaN"
        raise WrongOutputError(finding(codes.UNGUARDED, f"At {scenario.label}, the graph returned numbers."))

    def _tell(self, found: Finding, once: str = "") -> None:
        if (key := f"{found.code} {once}") not in self._told:
            self._told.add(key)
            if self.subject.provider != "cpu":
                found = replace(found, message=f"On {self.subject.provider}: {found.message}")
            self.report.add_finding(self.subject, found)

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
    sizes = EXAMPLE_GRIDS if signature.two_dimensional else EXAMPLE_LENGTHS
    if packing:
        return [packing.packed(feeder.feeds(Step(packing.fitted(signature.fitted(size))))) for size in sizes]
    pasts = EXAMPLE_PASTS if signature.decodes and not signature.fixed("past") else (0, 0)
    return [
        feeder.feeds(Step(signature.fitted(size), past=past)) for size, past in zip(sizes, pasts, strict=True)
    ]


def _untested(scenario: Scenario, error: NotRunError) -> Finding:
    if scenario.asked:
        message = f"{scenario.label} was asked for, and was not run: {str(error).rstrip('.')}."
        remedy = "Ask for a size that the model and the file take, and that fits in this machine's memory."
        return finding(codes.UNTESTED_RANGE, message, remedy=remedy)
    found = finding(codes.UNTESTED_RANGE, f"{scenario.covers} was not compared at {scenario.label}: {error}.")
    return replace(found, remedy=f"Use a larger machine. {found.remedy}") if "memory" in str(error) else found


@contextmanager
def running(
    content: Content,
    model: ir.Model,
    provider: Provider,
    feeder: Feeder,
    subject: Subject,
    report: Report,
    packing: Packing | None = None,
) -> Iterator[Runner]:
    runner = Runner(model, feeder, subject, report)
    with ExitStack() as stack:
        if provider.static and not feeder.signature.static:
            runner.is_idle = True
            report.tools.append(
                ToolRun(provider.name, provider.tool, "not_run", remark=("it takes fixed sizes"))
            )
        else:
            runner.open(content, provider, stack, packing)
        try:
            yield runner
        finally:
            runner.session = None
