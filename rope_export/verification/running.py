"""Runs a file on a provider, size after size, and turns each way of failing into a finding."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import CrashError, RunError
from rope_export.core.findings import Finding, node_name, run_finding, source_line
from rope_export.core.results import Report, Subject
from rope_export.runtimes.providers import Provider
from rope_export.runtimes.session import Session
from rope_export.verification.whole_model import Ledger

OUT_OF_MEMORY = re.compile(r"bad_alloc|bad allocation|Failed to allocate memory")
NAMED_NODE = re.compile(r"Name:'([^']+)'|[Nn]ode(?: name:)? ?[(']([^)']+)[)']|with name '([^']+)'")
BATCH_1_TABLES = "RotaryEmbedding does not broadcast tables of batch 1. `rope-export fix` expands them."


class FileRunner:
    def __init__(
        self, path: Path, model: ir.Model, provider: Provider, subject: Subject, report: Report
    ) -> None:
        self.subject, self.ledger = subject, Ledger(subject, report)
        self._path, self._provider, self._report = path, provider, report
        self._nodes = {node.name: (node_name(node), source_line(node), node.op_type) for node in model.graph}
        self._stack = ExitStack()
        self._session: Session | None = None

    def __enter__(self) -> Self:
        try:
            self._session = self._stack.enter_context(self._provider.open(self._path))
        except RunError as error:
            self._report.add_finding(self.subject, self._located(error, "The runtime cannot load it"))
        return self

    def __exit__(self, *_: object) -> None:
        self._session = None
        self._stack.close()

    def run(self, size: object, feeds: Arrays) -> Arrays | None:
        """None if it did not run, which the report then tells."""
        if self._session is None:
            self.ledger.not_run(size, "the runtime could not load the file, or was lost")
            return None
        try:
            return self._session.run(feeds)
        except RunError as error:
            if OUT_OF_MEMORY.search(str(error)):
                self.ledger.not_run(size, "it does not fit in memory")
            else:
                self.ledger.failed(size, self._located(error, f"At {size}"))
            if isinstance(error, CrashError):
                self._session = None
            return None

    def _located(self, error: RunError, when: str) -> Finding:
        found = run_finding(error, when)
        names = (name for groups in NAMED_NODE.findall(str(error)) for name in groups if name in self._nodes)
        name, location, operator = self._nodes.get(
            next((name for name in names if name), "\0"), (None, None, None)
        )
        remedy = BATCH_1_TABLES if operator == "RotaryEmbedding" and "batch" in when else found.remedy
        return replace(found, node=name, location=location, remedy=remedy)
