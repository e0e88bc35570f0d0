"""Runs an nvcc command and keeps what tests read: `keep_report.py FOLDER nvcc ...`.

That is what it printed (.txt), the PTX that it assembled (.ptx) and the command itself (.json).
"""

import json
import pathlib
import shutil
import subprocess
import sys
import tempfile

folder, command = pathlib.Path(sys.argv[1]), sys.argv[2:]
source = pathlib.Path(next(word for word in command if word.endswith(".cu")))
kept = folder / f"{source.parent.name}_{source.stem}"
folder.mkdir(exist_ok=True)
with tempfile.TemporaryDirectory() as intermediates:
    result = subprocess.run(
        [*command, "--keep", f"--keep-dir={intermediates}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if result.returncode:
        sys.stdout.buffer.write(result.stdout)
        sys.exit(result.returncode)
    shutil.copy(pathlib.Path(intermediates, f"{source.stem}.ptx"), kept.with_suffix(".ptx"))
kept.with_suffix(".txt").write_bytes(result.stdout)
kept.with_suffix(".json").write_text(json.dumps(command), "utf-8")
