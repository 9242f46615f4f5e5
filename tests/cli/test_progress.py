"""A terminal is told how far each stage is, and a pipe only which stage it is."""

import logging
import re

import pytest
from net_reference import Net, spec_file
from nets import net_file
from rich.progress import Progress
from support import cli

from rope_export import check
from rope_export.cli.terminal import _StageLine
from rope_export.system.stages import LOGGER, progress, stage

pytestmark = pytest.mark.quick


@pytest.fixture
def arguments(tmp_path):
    net = Net(context=64)
    return net_file(net, tmp_path / "m.onnx"), spec_file(net, tmp_path / "rope.toml")


def test_the_long_loops_count(arguments, caplog):
    file, spec = arguments
    with caplog.at_level(logging.DEBUG, LOGGER.name):
        check(file, against=spec)
    counts = {record.getMessage() for record in caplog.records if record.levelno == logging.DEBUG}
    assert {"layer 1 of 2, case 1", "layer 2 of 2"} <= counts
    assert any(re.fullmatch(r"case 2 of \d+, length 64 of 64", count) for count in counts)
    assert any(re.fullmatch(r"case 1 of \d+, step 1 of \d+", count) for count in counts)


def test_the_line_beside_the_spinner(caplog, monkeypatch):
    bar = Progress(disable=True)
    monkeypatch.setattr(LOGGER, "handlers", [_StageLine(bar)])
    [task] = bar.tasks
    assert task.description == "Starting"
    with caplog.at_level(logging.DEBUG, LOGGER.name):
        stage("Running")
        with progress("layer", 2, 30), progress("position", 4096):
            assert task.description == "Running: layer 2 of 30, position 4,096"
        assert task.description == "Running"


def test_a_pipe_gets_a_line_for_each_stage_and_no_more(arguments):
    file, spec = arguments
    result = cli("check", file, "--against", spec)
    stages = [line.partition("s] ")[2].split()[0] for line in result.stderr.splitlines()]
    assert stages == ["Reading", "Loading", "Applying", "Comparing", "Running", "Describing", "Running"]
