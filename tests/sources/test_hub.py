import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import LLAMA, cli

ANSWERS = {"gated": (401, "GatedRepo"), "misspelt": (401, "RepoNotFound"), "empty": (404, "EntryNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        status, code = ANSWERS.get(self.path.split("/")[2], (200, ""))
        self.body = json.dumps(LLAMA).encode()
        self.send_response(status)
        headers = {
            "X-Error-Code": code,
            "X-Repo-Commit": "a" * 40,
            "ETag": '"1"',
            "Content-Length": len(self.body),
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def show(source, port, home):
    kept = {
        name: value for name, value in os.environ.items() if "HF_" not in name and "proxy" not in name.lower()
    }
    return cli("show", source, env=kept | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home)})


def test_only_the_config_is_fetched(hub, tmp_path):
    assert show("someone/model", hub.server_port, tmp_path).returncode == 0
    assert {path for path in hub.paths if "someone" in path} == {"/someone/model/resolve/main/config.json"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "is gated"), ("misspelt", "Check the spelling"), ("empty", "no config.json")],
)
def test_the_message_says_which_it_was(hub, tmp_path, name, message):
    result = show(f"someone/{name}", hub.server_port, tmp_path)
    assert result.returncode == 2
    assert message in result.stderr


def test_no_network(tmp_path):
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        result = show("someone/model", never_listening.getsockname()[1], tmp_path)
    assert result.returncode == 2
    assert "cannot be reached" in result.stderr


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path):
    assert "no such built-in, file or folder" in show("private/spec.toml", hub.server_port, tmp_path).stderr
    assert hub.paths == []
