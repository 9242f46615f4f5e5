"""Applies all the rules that hold for any graph, whoever wrote it."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from rope_export.core.targets import Target
from rope_export.rules.interface import unused_input_findings
from rope_export.rules.structure import structure_findings
from rope_export.rules.target import target_findings
from rope_export.rules.validity import Checker, validity_findings
from rope_export.verdict.findings import Finding


def rule_findings(
    content: bytes | Path, model: ir.Model, target: Target, checker: Checker | None = None
) -> list[Finding]:
    """Return what the rules find, in time that is proportional to the nodes. External weights are not read.

    Args:
        content: The serialised model or its path, for the ONNX checker.
        model: The same model, loaded.
        target: Where it is meant to run. This adds rules, and turns some findings into warnings.
        checker: One for the same model that has served another target, so that its work is not repeated.
    """
    findings = [
        *validity_findings(checker or Checker(content, model), target),
        *structure_findings(model),
        *unused_input_findings(model),
        *target_findings(model, target),
    ]
    return [
        replace(finding, severity="warning") if finding.code in target.warning_codes else finding
        for finding in findings
    ]
