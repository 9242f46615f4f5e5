"""Sets up the environment and runs the tests. Arguments go to pytest."""

import subprocess
import sys

from environment import ROOT, python_with

sys.exit(subprocess.call([python_with("test"), "-m", "pytest", "-n", "2", *sys.argv[1:]], cwd=ROOT))
