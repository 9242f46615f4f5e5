"""`bench MODEL`. Nothing here depends on how long a run takes."""

import subprocess

import pytest
from small_models import folder_of

from rope_export import RequestError
from rope_export.api.bench import bench
from rope_export.benchmark import peak_memory


@pytest.mark.slow
def test_a_decoder_is_timed_on_a_prompt_and_on_a_step(tmp_path):
    report = bench(folder_of("llama", tmp_path), target="genai", length=24, seconds=0)
    assert report.passed
    assert [(timing.work.split(", ")[-1], timing.graph) for timing in report.timings] == [
        (work, graph) for work in ("24 tokens", "1 token after 24") for graph in ("stock", "genai")
    ]
    stock, ours = report.timings[:2]
    assert ours.speedup == stock.median_seconds / ours.median_seconds
    assert all(timing.peak_bytes > 0 and timing.remark.endswith("nodes") for timing in report.timings)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "qnn"}, "for qnn"),
        ({"target": "fused", "rope_only": True}, "for fused"),
        ({"threads": 0}, "--threads"),
        ({"length": 512}, "context is 512"),
        ({"grid": "3x3"}, "does not take 3x3"),
    ],
)
def test_bad_requests(options, cause, tmp_path):
    with pytest.raises(RequestError, match=cause):
        bench(folder_of("llama", tmp_path), **options)


@pytest.mark.quick
def test_the_memory_of_gpus_is_read_in_mebibytes(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, "3\n500\n"))
    assert peak_memory._used("cuda") == 503 * 1024 * 1024
