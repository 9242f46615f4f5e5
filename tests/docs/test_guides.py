import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, needs

RUNNERS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["gate", "decoder", "extend", pytest.param("dinov3", marks=needs("litert", "ncnn", "qnn", "webgpu"))],
)
def test_every_command_of_a_guide(name, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    blocks = re.findall(
        r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs" / "guides" / f"{name}.md").read_text("utf-8")
    )
    assert blocks
    for language, code in blocks:
        result = subprocess.run(
            [*RUNNERS[language], code],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        assert result.returncode == ("# fails" in code), code + result.stdout + result.stderr
        assert ("error: rope-frequencies" in result.stdout) == ("# fails" in code)
