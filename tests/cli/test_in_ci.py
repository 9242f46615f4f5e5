"""What a CI job relies on."""

import hashlib
import json
import os
import stat
import sys
from importlib.metadata import version
from xml.etree import ElementTree as xml

import onnx
import pytest
from net_reference import Net, spec_file
from nets import net_file
from small_models import image_export, vit
from support import cli, graph_of

import rope_export
from rope_export.core.sizes import Size
from rope_export.reports.as_junit import to_junit
from rope_export.verdict.findings import Finding
from rope_export.verdict.results import Report

KINDS = "json", "junit", "markdown", "html"


@pytest.fixture
def file(tmp_path):
    return net_file(Net(), tmp_path / "m.onnx")


def test_several_files_and_targets_in_one_report(file, tmp_path):
    wrong = net_file(Net(theta=5e3), tmp_path / "wrong.onnx")
    spec = spec_file(Net(), tmp_path / "rope.toml")
    result = cli(
        "check", file, wrong, "--target=portable", "--target=tensorrt", "--against", spec, "--json=-"
    )
    assert result.returncode == 1
    assert [
        (each["sha256"], each["target"], each["passed"]) for each in json.loads(result.stdout)["files"]
    ] == [
        (hashlib.sha256(path.read_bytes()).hexdigest(), target, path == file)
        for path in (file, wrong)
        for target in ("portable", "tensorrt")
    ]
    assert "s] Comparing the RoPE\n" in result.stderr


def test_a_second_value_is_refused(file):
    result = cli("fix", file, "-o", file.with_stem("out"), "--target", "qnn", "--target", "fused")
    assert result.returncode == 2
    assert "--target takes one value" in result.stderr


@pytest.mark.slow
def test_the_table_has_a_row_for_each_rope_in_100_columns():
    lines = cli("verify", "llama-2", "--length", 3).stdout.splitlines()
    [row] = [line for line in lines if line.startswith("llama-2")]
    assert row.count("%") == 3
    assert max(map(len, lines[: lines.index(row) + 1])) <= 100


def test_version():
    assert cli("--version").stdout == f"rope-export {version('rope-export')}\n"


@pytest.mark.slow
def test_verbose_shows_the_stack_behind_a_finding(tmp_path):
    file = image_export(vit()[0], tmp_path / "m.onnx")
    caller = "sin, cos = self.rope("
    assert caller not in cli("check", file).stdout
    assert caller in cli("check", file, "--verbose").stdout


def test_junit_as_gitlab_reads_it():
    report = Report(
        findings=[Finding("tile", text, "Mend it.", subject="m") for text in ("First.", "Second.")]
    )
    tests = list(xml.fromstring(to_junit(report)).iter("testcase"))
    assert len({(each.get("classname"), each.get("name")) for each in tests}) == len(tests) == 3
    assert "Second." in tests[1].find("failure").text


@pytest.mark.parametrize(
    ("argument", "cause"), [("--target=qn", "Did you mean"), ("--no-such", "command line")]
)
def test_a_refused_run_replaces_an_older_report(file, tmp_path, argument, cause):
    reports = [word for kind in KINDS for word in (f"--{kind}", tmp_path / kind)]
    assert cli("check", file, *reports).returncode == 0
    assert cli("check", file, *reports, argument).returncode == 2
    assert all(cause in (tmp_path / kind).read_text() for kind in KINDS)
    assert json.loads((tmp_path / "json").read_text())["passed"] is False
    assert xml.parse(tmp_path / "junit").getroot().get("failures") == "1"


def test_a_refused_run_replaces_no_other_file(file, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert cli("check", file, "--json", tmp_path / "config.json", "--target=qn").returncode == 2
    assert (tmp_path / "config.json").read_text() == "{}"


def with_data(path, net=None):
    model = onnx.load(net_file(net or Net(spelling="onnx ids", tables="stored"), path))
    onnx.save(model, path, save_as_external_data=True, location="m.onnx_data")
    return path


def test_a_file_in_the_hugging_face_cache(tmp_path):
    snapshot = tmp_path / "snapshots" / "abc" / "onnx"
    blobs = tmp_path / "blobs"
    for folder in (snapshot, blobs):
        folder.mkdir(parents=True)
    file = with_data(snapshot / "m.onnx")
    spec = spec_file(Net(), tmp_path / "rope.toml")
    for index, each in enumerate(list(snapshot.iterdir())):
        each.symlink_to(os.path.relpath(each.rename(blobs / str(index)), snapshot))
    in_place = rope_export.check(file, against=spec, rope_only=True, target="fused")
    assert (in_place.passed, in_place.checked) == (True, ["rules", "rope"])
    with pytest.raises(rope_export.RequestError, match="Hugging Face cache"):
        rope_export.export("llama-2", file)
    rope_export.check(file, against=spec, target="fused").raise_for_failure()
    rope_export.fix(file, tmp_path / "out.onnx", target="fused").raise_for_failure()
    rope_export.check(tmp_path / "out.onnx", against=spec, target="fused").raise_for_failure()
    data = snapshot / "m.onnx_data"
    elsewhere = data.resolve().rename(tmp_path / "elsewhere")
    data.unlink()
    data.symlink_to(elsewhere)
    with pytest.raises(rope_export.RequestError, match="outside its folder"):
        rope_export.check(file)


def test_a_replaced_model_keeps_its_mode_and_leaves_no_orphan(tmp_path):
    (out := tmp_path / "out").mkdir()

    def fixed(layers):
        (source := tmp_path / str(layers)).mkdir()
        report = rope_export.fix(with_data(source / "m.onnx", Net(layers=layers)), out / "m.onnx")
        return set(report.written)

    first = fixed(1)
    (out / "m.onnx").chmod(0o640)
    (out / "kept.onnx").write_bytes((out / "m.onnx").read_bytes())
    fixed(2)
    assert fixed(3) | first | {str(out / "kept.onnx")} == set(map(str, out.iterdir()))
    assert stat.S_IMODE((out / "m.onnx").stat().st_mode) == 0o640
    [data] = first - {str(out / "m.onnx")}
    with pytest.raises(rope_export.RequestError, match="is not a file as"):
        rope_export.export("llama-2", data)
    rope_export.export(
        "llama-2", out / "m.onnx", max_position=9, graph="tables", force=True
    ).raise_for_failure()
    assert set(map(str, out.iterdir())) == first | {str(out / "kept.onnx")}


def test_only_one_report_goes_to_standard_output(file):
    result = cli("check", file, "--json=-", "--junit=-")
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.parametrize(
    ("options", "gap", "evidence"),
    [
        ([], "rope, attention, outputs", "rope"),
        (["--against=llama-2", "--target=rknn"], "the vendor's tool", "tool"),
    ],
)
def test_the_last_line_says_at_once_what_was_not_checked(options, gap, evidence, tmp_path):
    (file := tmp_path / "m.onnx").write_bytes(graph_of("llama-2", "rknn", fixed=Size(4), max_position=4095))
    environment = os.environ | {"ROPE_EXPORT_HOME": str(tmp_path)}
    result = cli("check", file, *options, env=environment)
    verdict, gaps, _ = result.stdout.splitlines()[-1].split(". ", 2)
    assert (result.returncode, verdict, gaps.startswith("Not checked: "), gap in gaps) == (
        0,
        "PASSED",
        True,
        True,
    )
    required = cli("check", file, *options, "--require", "rules", "--require", evidence, env=environment)
    assert (required.returncode, "error: not-checked" in required.stdout) == (1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="The report is that of GNU's OpenMP.")
def test_torchs_idle_threads_do_not_spin(tmp_path):
    environment = os.environ | {"OMP_DISPLAY_ENV": "VERBOSE"}
    result = cli("export", "dinov3-vits16", "-o", "g.onnx", cwd=tmp_path, env=environment)
    assert "GOMP_SPINCOUNT = '0'" in result.stderr
