"""Sets up the environment and runs rope-export with the arguments given."""

import subprocess
import sys

from environment import python_with

sys.exit(subprocess.call([python_with("bench"), "-P", "-m", "rope_export", *sys.argv[1:]]))
