"""With this folder on PYTHONPATH, Python and every process that it starts use the emulated CUDA kernels."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "support"))
import emulated_build

sys.path.pop()
emulated_build.install()
