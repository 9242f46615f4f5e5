import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest
from model_folders import builders_folder, contents
from support import cli

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves one repository, and counts the bytes that it sends of each file."""

    def do_HEAD(self):
        self.answer(send_body=False)

    def do_GET(self):
        self.answer(send_body=True)

    def answer(self, send_body):
        files = self.server.files
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        status = 200
        if "/tree/" in self.path:
            entries = [
                {"type": "file", "path": path, "size": len(body), "oid": etag(body)}
                for path, body in files.items()
            ]
            body = json.dumps(entries).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps(
                {"id": "someone/model", "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            ).encode()
        else:
            body = files.get(name, b"")
            status = 200 if name in files else 404
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{etag(body)}"', "X-Error-Code": "EntryNotFound"}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status = 206
            body = body[int(wanted[1]) : int(wanted[2]) + 1]

        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if send_body:
            self.server.sent[name] = self.server.sent.get(name, 0) + len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(body):
    return hashlib.sha1(body).hexdigest()


@pytest.mark.slow
def test_of_an_id_only_what_the_evidence_needs_is_fetched(tmp_path):
    folder, model = builders_folder(tmp_path)
    model.save_pretrained(folder)
    onnx.save(
        onnx.load(folder / "model.onnx"),
        folder / "model.onnx",
        save_as_external_data=True,
        location="model.onnx.data",
    )

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {f"cpu/{path}": content for path, content in contents(folder).items()}
        server.sent = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kept = {
            name: value
            for name, value in os.environ.items()
            if "HF_" not in name and "proxy" not in name.lower()
        }
        environment = kept | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
        }
        try:
            result = cli("check", "someone/model", "--rope-only", "--require", "rope", env=environment)
            assert result.returncode == 0, result.stdout + result.stderr
            # These are the two tables, of 512 positions and 8 pairs in fp32.
            assert server.sent["cpu/model.onnx.data"] == 2 * 512 * 8 * 4
            assert "cpu/model.safetensors" not in server.sent

            result = cli(
                "check", "someone/model", "--subfolder", "cpu", "--require", "outputs", env=environment
            )
            assert result.returncode == 0, result.stdout + result.stderr
            result = cli("fix", "someone/model:cpu", "-o", tmp_path / "out", env=environment)
            assert result.returncode == 0, result.stdout + result.stderr
            assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
        finally:
            server.shutdown()
