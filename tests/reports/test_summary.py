"""The last line, the table above it and the counting of repeats, from reports that are made by hand."""

import numpy as np
import onnxruntime
import pytest
from support import parse_graph

from rope_export.reports.findings import counted_line, repeats
from rope_export.reports.remarks import remarks
from rope_export.reports.summary import evidence_rows, last_line
from rope_export.verdict import codes
from rope_export.verdict.coverage import Coverage
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.results import NotChecked, Report

pytestmark = pytest.mark.quick


def test_the_last_line_is_short_whatever_was_found():
    findings = [Finding(name, "", "") for name in codes.CODES]
    line = last_line(Report(findings=findings, checked=["rules", "runs", "rope", "attention", "outputs"]))
    assert line.startswith("FAILED. Errors: tile, control-flow, wide-type and ")
    assert len(line) < 120


def test_the_reasons_stand_in_the_table_and_not_in_the_last_line():
    report = Report(passed=True, checked=["rules"], not_checked=[NotChecked("outputs", "no weights")])
    assert last_line(report) == "PASSED. Not checked: outputs. Checked: rules."
    assert evidence_rows(report) == [("rules", "checked", ""), ("outputs", "not checked", "no weights")]


def test_evidence_with_an_error_is_shown_as_failed():
    report = Report(checked=["rules", "rope"], failed=["rope"], coverage=[Coverage("a", "rope", 15, 16)])
    assert evidence_rows(report) == [("rules", "checked", ""), ("rope", "failed", "")]


def test_of_several_graphs_the_table_gives_the_least_reach():
    coverage = [Coverage("a", "rope", 4095, 4096), Coverage("b", "rope", 131071, 600)]
    [row] = evidence_rows(Report(checked=["rope"], coverage=coverage))
    assert row.detail == "positions 0 to 4,095, sequences of up to 600 tokens"


def test_repeated_lines_are_counted():
    tiles = [
        Finding("tile", "It is a Tile.", "", subject="m.onnx", node=f"n{number}") for number in range(60)
    ]
    [alike] = repeats(tiles)
    assert counted_line(alike) == "m.onnx: It is a Tile. Node n0. This was found 60 times."
    changed = [f"n{number}: a Tile became Concat" for number in range(60)]
    assert list(remarks(Report(changed=[*changed, "the nodes were sorted"]))) == [
        "Changed: n0: a Tile became Concat; the same in 59 more places.",
        "Changed: the nodes were sorted.",
    ]


def test_a_message_of_onnxruntime_keeps_its_node_and_its_cause_and_loses_its_source_lines():
    model = parse_graph(
        "g (float[n] x) => (float[3] y) { s = Constant<value_ints = [3]>() y = Reshape(x, s) }"
    )
    model.graph.node[1].name = "shaper"
    with pytest.raises(Exception, match="ONNXRuntimeError") as raised:
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": np.ones(4, np.float32)})
    message = finding(codes.RUN_FAILED, str(raised.value)).message
    assert message.startswith("onnxruntime reports: the Reshape node 'shaper' failed. ")
    assert "cannot be reshaped" in message
    assert "::" not in message
    assert "onnxruntime_src" not in message
