import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rope_export.core.errors import RequestError
from rope_export.system.output_folder import MANIFEST, writing_folder
from rope_export.system.protection import will_read

pytestmark = pytest.mark.quick
NAMES = st.sampled_from(["config.json", "model.onnx", "onnx/model.onnx", "onnx/model.onnx_data", "notes.txt"])
FILES = st.dictionaries(NAMES, st.text("ab", min_size=1, max_size=3), min_size=1)


def write(folder, files, command="fix", force=False):
    # Waiting for the disk would take most of the time.
    with mock.patch("os.fsync"), writing_folder(folder, command, force) as output:
        for name, text in files.items():
            output.place(name).write_text(text)
        output.publish()


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@given(first=FILES, users=FILES, second=FILES, force=st.booleans())
def test_a_users_file_goes_only_when_forced_and_written_anew(first, users, second, force):
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "out")
        write(folder, first)
        users = {name: f"mine {text}" for name, text in users.items()}
        for name, text in users.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)

        if force or users.keys().isdisjoint({*first, *second}):
            write(folder, second, force=force)
            assert read(folder) == users | second
        else:
            with pytest.raises(RequestError, match="--force"):
                write(folder, second)
            assert read(folder) == first | users
        assert [path.name for path in Path(parent).iterdir()] == ["out"]


def test_another_commands_folder_needs_force(tmp_path):
    write(tmp_path, {"model.onnx": "a"}, "backbone")
    with pytest.raises(RequestError, match="not empty"):
        write(tmp_path, {"other.onnx": "b"})


def test_a_failure_halfway_puts_the_earlier_files_back(tmp_path):
    earlier = {"a": "1", "b": "2"}
    write(tmp_path, earlier)
    rename = Path.rename

    def fail_on_the_last(source, destination):
        if source.name == "c":
            raise OSError("No space left on device")
        return rename(source, destination)

    with mock.patch.object(Path, "rename", fail_on_the_last), pytest.raises(RequestError, match="No space"):
        write(tmp_path, {"a": "3", "c": "4"})
    assert read(tmp_path) == earlier


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    write(tmp_path / "out", {"a": "1"})
    (tmp_path / "a").write_text("1")
    manifest = tmp_path / "out" / MANIFEST
    manifest.write_text(manifest.read_text().replace('"a"', '"../a"'))
    write(tmp_path / "out", {"b": "2"}, force=True)
    assert (tmp_path / "a").read_text() == "1"


def test_a_linked_subfolder_is_not_written_through(tmp_path):
    (tmp_path / "input").mkdir()
    (tmp_path / "input/model.onnx").write_text("mine")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/onnx").symlink_to(tmp_path / "input")
    with pytest.raises(RequestError, match="leads out of the folder"):
        write(tmp_path / "out", {"onnx/model.onnx": "new"}, force=True)
    assert read(tmp_path / "input") == {"model.onnx": "mine"}


def test_a_file_in_the_place_of_a_subfolder_is_named(tmp_path):
    (tmp_path / "onnx").write_text("mine")
    with pytest.raises(RequestError, match="onnx is not a folder"):
        write(tmp_path, {"onnx/model.onnx": "new"}, force=True)


def test_a_run_may_not_read_its_own_output(tmp_path):
    write(tmp_path, {"config.json": "{}"})
    with pytest.raises(RequestError, match="also an input"), writing_folder(tmp_path, "fix", force=True):
        will_read([tmp_path / "config.json"])
