import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from small_models import model_of
from support import LLAMA, cli

ANSWERS = {"gated": (401, "GatedRepo"), "misspelt": (401, "RepoNotFound"), "empty": (404, "EntryNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        name = self.path.rpartition("/")[2]
        status, code = ANSWERS.get(self.path.split("/")[2], (200, ""))
        if status == 200 and name not in self.server.files:
            status, code = ANSWERS["empty"]
        self.body = self.server.files.get(name, b"")
        self.server.agents.add(self.headers["User-Agent"])
        self.send_response(status)
        headers = {
            "X-Error-Code": code,
            "X-Repo-Commit": "a" * 40,
            "ETag": f'"{hashlib.sha1(self.body).hexdigest()}"',
            "Content-Length": len(self.body),
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body[: 9 if "broken" in self.path else None])

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        server.agents = set()
        server.files = {"config.json": json.dumps(LLAMA).encode()}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def show(source, port, home, command="show"):
    kept = {
        name: value for name, value in os.environ.items() if "HF_" not in name and "proxy" not in name.lower()
    }
    return cli(
        command,
        source,
        env=kept | {"AI_AGENT": "mine"} | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home)},
    )


def test_only_the_config_is_fetched(hub, tmp_path):
    assert show("someone/model", hub.server_port, tmp_path).returncode == 0
    assert set(hub.paths) == {"/someone/model/resolve/main/config.json"}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "is gated"),
        ("misspelt", "Check the spelling"),
        ("empty", "no config.json"),
        ("broken", "broke off"),
    ],
)
def test_the_message_says_which_it_was(hub, tmp_path, name, message):
    result = show(f"someone/{name}", hub.server_port, tmp_path)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.slow
def test_no_network(tmp_path):
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        result = show("someone/model", never_listening.getsockname()[1], tmp_path)
    assert result.returncode == 2
    assert "cannot be reached" in result.stderr


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path):
    assert "no such built-in, file or folder" in show("private/spec.toml", hub.server_port, tmp_path).stderr
    assert hub.paths == []


@pytest.mark.slow
def test_a_model_with_only_bin_weights_is_downloaded_and_nothing_else_is_sent(hub, tmp_path):
    torch.save(model_of("llama", tmp_path).state_dict(), tmp_path / "weights")
    hub.files["pytorch_model.bin"] = (tmp_path / "weights").read_bytes()
    result = show("someone/model", hub.server_port, tmp_path / "home", "backbone")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "seeded random" not in result.stdout
    assert all(path.startswith("/someone/model/resolve/") for path in hub.paths)
    assert not any("agent/" in agent or "torch/" in agent or "session" in agent for agent in hub.agents)
    del hub.files["pytorch_model.bin"]
    assert "has no weights" in show("someone/other", hub.server_port, tmp_path / "home", "backbone").stderr


def test_a_revision_and_a_subfolder(hub, tmp_path):
    assert show("someone/model@v2:text", hub.server_port, tmp_path).returncode == 0
    assert set(hub.paths) == {"/someone/model/resolve/v2/text/config.json"}
