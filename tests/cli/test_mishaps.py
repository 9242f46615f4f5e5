"""Whatever the file or the machine does, the status is 0, 1 or 2, with no traceback."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from net_reference import Net, in_float64
from nets import feeds_for, net_file
from small_models import model_of
from support import ROOT, cli, codes_of, parse_graph, run

import rope_export
from rope_export.system.workers import core_count, run_all

COMMAND = [sys.executable, "-P", "-m", "rope_export"]
ENDLESS = """g (float[N, 4] x) => (float[N, 4] y) {
    yes = Constant<value = bool {1}>()
    y = Loop("", yes, x) <body = b (int64 i, bool c, float[N, 4] a) => (bool d, float[N, 4] e) {
        d = Identity(c) e = Abs(a) }> }"""


@pytest.fixture
def file(tmp_path):
    return net_file(Net(layers=1), tmp_path / "m.onnx")


@pytest.fixture
def endless(tmp_path):
    onnx.save(parse_graph(ENDLESS), tmp_path / "endless.onnx")
    return tmp_path / "endless.onnx"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph: setattr(graph.node[0], "name", "NOT-UTF-8"), "is not UTF-8"),
        (lambda graph: setattr(graph.initializer[0], "data_type", 0), "undefined type"),
        (lambda graph: setattr(graph.input[0].type.tensor_type, "elem_type", 0), "undefined type"),
        (
            lambda graph: next(node for node in graph.node if node.op_type == "Mul").input.pop(),
            "too few inputs",
        ),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(file, damage, cause):
    damage((model := onnx.load(file)).graph)
    file.write_bytes(model.SerializeToString().replace(b"NOT-UTF-8", b"\xff" * 9))
    for command in (rope_export.check, lambda path: rope_export.fix(path, file.with_stem("out"))):
        with pytest.raises(rope_export.RequestError, match=cause):
            command(file)


def test_an_output_that_is_an_input(file):
    model = onnx.load(file)
    model.graph.output.append(model.graph.input[0])
    onnx.save(model, file)
    rope_export.check(file).raise_for_failure()
    rope_export.fix(file, file.with_stem("out"), target="fused").raise_for_failure()
    net = Net(layers=1)
    hidden, *_, ids = run(file.with_stem("out"), **feeds_for(net, [3, 1, 4]))
    np.testing.assert_allclose(hidden[0], in_float64(net, [3, 1, 4]), atol=1e-4)
    assert ids.tolist() == [[3, 1, 4]]


def test_a_path_that_is_not_utf_8(file, tmp_path):
    odd = file.rename(tmp_path / os.fsdecode(b"mod\xe8le.onnx"))
    with pytest.raises(rope_export.RequestError, match="not UTF-8"):
        rope_export.check(odd)


def test_an_endless_loop_is_stopped(endless, monkeypatch):
    monkeypatch.setattr("rope_export.runtimes.ort.FIRST_LOOP_SECONDS", 0.2)
    assert codes_of(rope_export.check(endless, target="onnxruntime")) == {"runtime-crash"}
    assert not rope_export.fix(endless, endless.with_stem("out"), target="onnxruntime").passed


def test_a_full_disk(file, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    (out := tmp_path / "out.onnx").write_text("older")
    result = subprocess.run(
        [*COMMAND, "fix", file, "-o", out, "--force"], capture_output=True, text=True, preexec_fn=limit
    )
    assert (result.returncode, out.read_text()) == (2, "older")
    assert "room" in result.stderr
    with open("/dev/full", "w") as full:
        result = subprocess.run([*COMMAND, "check", file], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 2
    assert "No space left" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_closed_pipe_changes_no_verdict(file, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    assert (
        subprocess.call([*COMMAND, "check", file, "--json", tmp_path / "r"], stdout=writer, stderr=writer)
        == 0
    )
    assert (tmp_path / "r").exists()
    assert subprocess.call([*COMMAND, "--help"], stdout=writer) == 0


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_progress_that_cannot_be_shown_changes_no_verdict(redirection, file):
    assert subprocess.call(["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "check", file]) == 0


def started(arguments, stage, scratch, launcher=()):
    process = subprocess.Popen(
        [*launcher, *COMMAND, *arguments],
        process_group=0,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
        # A shell's background job ignores it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    next(line for line in process.stderr if stage in line)
    return process, psutil.Process(process.pid).children(recursive=True)


def have_ended(processes):
    _, alive = psutil.wait_procs(processes, 2)
    return all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_native_code_and_leaves_nothing(endless, tmp_path, sent):
    process, children = started(["fix", endless, "-o", tmp_path / "out"], "Rewriting", tmp_path)
    time.sleep(0.5)
    process.send_signal(sent)
    assert (process.wait(20), have_ended(children)) == (-sent, True)
    assert list(tmp_path.iterdir()) == [endless]
    assert "Traceback" not in process.stderr.read()


def test_sigterm_leaves_no_worker(tmp_path):
    process, _ = started(["verify"], "Exporting", tmp_path)
    while core_count() > 1 and len(psutil.Process(process.pid).children(recursive=True)) < 3:
        time.sleep(0.1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    assert (process.wait(20), have_ended(children), list(tmp_path.iterdir())) == (-signal.SIGTERM, True, [])


def test_a_crash_is_status_2(endless, tmp_path):
    process, [child] = started(["check", endless], "Running", tmp_path)
    child.send_signal(signal.SIGSEGV)
    assert process.wait(20) == 2
    assert "ended by SIGSEGV" in process.stderr.read()


def test_the_work_of_a_lost_worker_is_done_here():
    own = os.getpid()

    def square(number):
        time.sleep(0.1) if os.getpid() == own else os._exit(1)
        return number**2

    assert run_all(square, range(5), 2) == [0, 1, 4, 9, 16]


def test_what_a_library_prints_is_escaped(file, tmp_path):
    (tmp_path / "net.py").write_text(
        "import logging, os\ndef build():\n"
        "    logging.getLogger('any').warning('a\\x1b[2Jb')\n    os.write(2, b'c\\x1b[2Jd\\n')"
    )
    printed = cli("check", file, "--against", f"{tmp_path}/net.py:build").stderr
    assert r"a\x1b[2Jb" in printed
    assert r"c\x1b[2Jd" in printed


def test_damaged_files():
    result = subprocess.run(
        [sys.executable, ROOT / "tests" / "fuzzing.py", "60"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


AS_PID_1 = ["unshare", "--pid", "--fork", "--map-root-user"]


@pytest.mark.parametrize("earlier_child", [False, True])
def test_sigterm_as_the_first_process_of_a_container(earlier_child, endless, tmp_path):
    if not shutil.which("unshare") or subprocess.call([*AS_PID_1, "true"]):
        pytest.skip("no PID namespace can be made here")
    process, [first, *_] = started(["check", endless], "Running", tmp_path, AS_PID_1)
    if earlier_child:
        first.send_signal(signal.SIGCHLD)
        time.sleep(0.2)
    first.terminate()
    assert process.wait(20) == 128 + signal.SIGTERM
    assert "Traceback" not in process.stderr.read()


def comes_to(is_stopped, processes):
    for _ in range(100):
        if all((each.status() == psutil.STATUS_STOPPED) == is_stopped for each in processes):
            return True
        time.sleep(0.05)
    return False


def test_ctrl_z_stops_the_work_and_fg_resumes_it(endless, tmp_path):
    process, children = started(["check", endless], "Running", tmp_path)
    everyone = [psutil.Process(process.pid), *children]
    os.killpg(process.pid, signal.SIGTSTP)
    has_stopped = comes_to(True, everyone)
    os.killpg(process.pid, signal.SIGCONT)
    has_resumed = comes_to(False, everyone)
    process.terminate()
    assert (has_stopped, has_resumed, process.wait(20)) == (True, True, -signal.SIGTERM)


@pytest.fixture
def as_on_windows(monkeypatch, tmp_path):
    """A file that is mapped can be neither deleted nor renamed. Gives the folder for temporary files."""

    def refusing(function):
        def unless_mapped(path, *arguments, **options):
            inode = os.stat(path, dir_fd=options.get("dir_fd"), follow_symlinks=False).st_ino
            if str(inode) in (line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines()):
                raise PermissionError(13, "The file is being used by another process", str(path))
            return function(path, *arguments, **options)

        return unless_mapped

    for name in ("unlink", "replace", "rename"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    return scratch


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_mapped_weights_are_let_go_before_their_files_are_deleted(as_on_windows, tmp_path):
    file = net_file(Net(layers=1, tables="stored"), tmp_path / "m.onnx")
    assert rope_export.check(file, against="llama-2").findings
    with pytest.raises(rope_export.RequestError):
        rope_export.check(file, against=tmp_path / "absent.json")
    assert rope_export.fix(file, tmp_path / "fixed.onnx")
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights")
    assert rope_export.fix(file, tmp_path / "fixed.onnx")
    assert rope_export.backbone(model_of("llama", tmp_path), tmp_path / "whole.onnx", length=4)
    assert list(tmp_path.rglob(".rope-export-*")) == []


def test_a_report_on_standard_output_is_utf_8_whatever_the_code_page(file):
    named = file.rename(file.with_stem("modèle-模型"))
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    printed = subprocess.run([*COMMAND, "check", named, "--markdown=-"], capture_output=True, env=environment)
    assert "modèle-模型" in printed.stdout.decode("utf-8")


def test_every_file_gets_its_verdict_when_one_is_bad(file, tmp_path):
    (damaged := tmp_path / "damaged.onnx").write_bytes(file.read_bytes()[:999])
    result = cli("check", damaged, tmp_path / "absent.onnx", file, "--json=-")
    files = json.loads(result.stdout)["files"]
    assert (result.returncode, [each["passed"] for each in files]) == (2, [False, False, True])
    assert "truncated" in files[0]["refused"]
    assert "no such file" in files[1]["refused"]
