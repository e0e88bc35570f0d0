"""`stopped_saves.py SOURCE BEFORE RESULTS KIND HOW` stops a save at each file operation in turn.

Each save goes into a copy of the folder BEFORE, which then moves to RESULTS/<number>. The last one
is not stopped. HOW is "kill", "error" or "full", which is a limit on the size of files. The KIND
"recovery" only opens the folder.
"""

import errno
import itertools
import os
import pathlib
import resource
import shutil
import signal
import sys
import warnings

import jax
import numpy as np

from jax_megamoe.checkpoints import Checkpoint, load_moe, save_adapters, save_moe

source, before, results = map(pathlib.Path, sys.argv[1:4])
kind, how = sys.argv[4:]
folder = results / "folder"
config, arrays = load_moe(source, 0, lora_rank=2, adapters=False)
arrays = jax.tree.map(np.array, arrays)  # so that a child has no need of JAX's threads
arrays["up_lora_b"] += 1
if kind != "adapters":
    arrays["gate"], arrays["down"] = (np.float32(arrays[key]) * 1.001 for key in ("gate", "down"))

SAVES = {
    "in place": lambda: save_moe(folder, config, arrays, folder, 0),
    "copy": lambda: save_moe(folder, config, arrays, source, 0, merge=False),
    "adapters": lambda: save_adapters(folder, config, arrays, source, 0),
    "recovery": lambda: Checkpoint(folder),
}
CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.fsync")


def save_until(last):
    """Returns whether it ran to its end with no trouble."""
    count, fsync = itertools.count(), os.fsync

    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and next(count) == last:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, "planted")

    if how == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (4**last, 4**last))
    else:
        os.fsync = lambda descriptor: sys.audit("os.fsync") or fsync(descriptor)
        sys.addaudithook(hook)
    try:
        SAVES[kind]()
    except OSError as error:
        assert error.errno in (errno.EIO, errno.EFBIG), error
        return False
    return next(count) <= last


warnings.filterwarnings("ignore", r".*fork\(\)")
for number in itertools.count():
    shutil.copytree(before, folder)
    if (child := os.fork()) == 0:
        os._exit(0 if save_until(number) else 3)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL if how == "kill" else 3), status
    folder.rename(results / str(number))
    if status == 0:
        break
