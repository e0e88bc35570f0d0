"""Runs two Python programs side by side."""

import os
import subprocess
import sys


def run_two(*commands, **variables):
    """What each printed. Both must succeed. `variables` are added to their environment."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", **variables}
    children = [
        subprocess.Popen([sys.executable, *map(str, c)], env=environment, stdout=subprocess.PIPE)
        for c in commands
    ]
    try:
        outputs = [child.communicate(timeout=300)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0]
    return outputs
