import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, cli, without

from rope_export.verdict.codes import CODES


def test_verify_prints_plainly_and_reports(tmp_path):
    spec = tmp_path / "[bold]<b>&.toml"
    spec.write_text('kind = "tarflow"\ndim = 4')
    reports = [f"--{kind}={tmp_path / kind}" for kind in ("json", "html")]
    result = cli("verify", spec.name, "--dtype", "FP16,float32", "--grid", "14X14", *reports, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert spec.name in result.stdout
    assert "\x1b" not in result.stdout + result.stderr
    report = json.loads((tmp_path / "json").read_text())
    assert (report["schema"], report["passed"], report["findings"]) == (1, True, [])
    case = report["cases"][0]
    assert (case["source"], case["dtype"], case["provider"], case["status"]) == (
        spec.name,
        "fp16",
        "cpu",
        "passed",
    )
    assert case["size"].startswith("14x14")
    assert 0 < case["error"] <= case["budget"]
    page = (tmp_path / "html").read_text()
    assert "[bold]&lt;b&gt;&amp;.toml" in page
    assert "<b>" not in page
    assert "&lt;svg" not in page


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("verify llama-2 --dtype fp8", "fp8"),
        ("verify tarflow --grid 14", "such as 14x14"),
        ("verify tarflow --grid 9999x9999", "1,048,576"),
        ("verify llama-2 --length 0", "out of range"),
        ("verify llama-2 --grid 2x2", "Use --length"),
        ("verify llama-2 --target qn", "Did you mean 'qnn'"),
        ("verify llama-2 --json missing/report.json", "Cannot write"),
        ("export llama-2 -o .", "not a regular file"),
        ("export gemma-3 -o g.onnx", "--layer-type full_attention"),
        ("export llama-2 -o g.onnx --length 1000000", "The limit is"),
        ("export llama-2 -o g.onnx --json g.onnx", "another output"),
        ("explain tiles", "Did you mean 'tile'"),
    ],
)
def test_bad_requests_are_status_2_without_a_traceback(tmp_path, arguments, message):
    result = cli(*arguments.split(), cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_an_output_never_replaces_the_source(tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text('kind = "tarflow"\ndim = 4')
    assert cli("export", spec, "-o", spec).returncode == 2
    assert spec.read_text() == 'kind = "tarflow"\ndim = 4'


def test_help_explain_and_show_need_no_torch():
    assert "verify" in without("torch", "--help").stdout
    assert all(name in without("torch", "explain").stdout for name in ("tile", *list(CODES)[-1:]))
    assert CODES["tile"].why in without("torch", "explain", "tile").stdout
    assert "documents only" in without("torch", "show").stdout


@pytest.mark.slow
def test_builtins_need_no_transformers_and_a_config_asks_for_it(tmp_path):
    assert without("transformers", "verify", "glm-4", "--dtype", "fp32").returncode == 0
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    result = without("transformers", "show", tmp_path)
    assert result.returncode == 2
    assert "`hf` extra" in result.stderr


@pytest.mark.slow
def test_bench_times_every_graph(tmp_path):
    assert cli("bench", "phi-2", "--length", 8, "--json", tmp_path / "r.json").returncode == 0
    timings = {row["graph"]: row for row in json.loads((tmp_path / "r.json").read_text())["timings"]}
    assert {"stock", "stock, opset 23", "stock, then onnxslim", "portable", "fused", "copy of q and k"} <= {
        *timings
    }
    assert (
        timings["fused"]["speedup"] == timings["stock"]["median_seconds"] / timings["fused"]["median_seconds"]
    )


def test_the_wheel_holds_every_file_under_one_package(tmp_path):
    project = shutil.copytree(
        ROOT, tmp_path / "project", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build")
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, project], check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packed == {
        f"rope_export/{path.relative_to(ROOT).as_posix().removeprefix('rope_export/')}"
        for folder in ("rope_export", "cli", "models")
        for path in (ROOT / folder).rglob("*.*")
        if path.suffix != ".pyc"
    }
