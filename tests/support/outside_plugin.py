"""The example plugin, installed as its author's users would, but into a scratch folder."""

import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "examples" / "plugin-norm-fence"


def install_example(target):
    """Build and install it with pip. Putting `target` on `sys.path` then makes it available."""
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, SOURCE], check=True)
    return target
