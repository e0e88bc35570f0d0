"""Compiles a copy of the kernels with faults planted in it, and runs cases on each fault.

All the faults go into one copy, each behind a switch, so that there is one compilation. A child
process loads it ahead of the interpreter's module, whose handlers then launch the faulty kernels.
"""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

from jax_megamoe.runtime import native

HERE = pathlib.Path(__file__).parent
FFI = HERE.parents[1] / "ffi"
FLAGS = ["-std=c++20", "-O1", "-w", "-fno-strict-aliasing", "-ffp-contract=off", "-shared", "-fPIC"]

# What can come of a fault, beside the interpreter's own errors.
RIGHT, WRONG, NOT_REACHED = "right", "wrong result", "no case reaches it"


def included_by(file):
    """`file` and the headers under ffi/ that it includes, which stop at the hardware layer."""
    found = [file]
    for path in found:
        headers = [FFI / name for name in re.findall(r'#include "(.+)"', path.read_text())]
        found += [header for header in headers if header.exists() and header not in found]
    return found


def kernels():
    """The source of every kernel that the interpreter runs."""
    return [
        file
        for file in sorted(FFI.rglob("*.cu"))
        if any('#include "hardware.h"' in path.read_text() for path in included_by(file))
    ]


def sources(kernels):
    """The text of each file that the kernels are made of."""
    return {path: path.read_text() for kernel in kernels for path in included_by(kernel)}


def compile_for_interpreter(files, library, *options, ffi=FFI):
    command = [os.environ.get("CXX", "c++"), *FLAGS, *options, f"-I{ffi}", f"-I{ffi}/interpret"]
    command += ["-xc++", *files, "-xnone", native.load("interpret").__file__, "-o", library]
    subprocess.run(command, check=True)


def build(folder, kernels, texts):
    """A library of the kernels, with `texts` in place of those files."""
    copy, library = shutil.copytree(FFI, folder / "ffi"), folder / "faulty.so"
    for path, text in texts.items():
        (copy / path.relative_to(FFI)).write_text(text)
    files = [copy / kernel.relative_to(FFI) for kernel in kernels]
    compile_for_interpreter(files, library, "-include", HERE / "planted.h", ffi=copy)
    return library


def outcomes(library, cases_by_fault):
    """What comes of each fault in the cases named for it, if any. The first is `planted(1)`."""
    command = [sys.executable, HERE / "run_planted.py", library, json.dumps(cases_by_fault)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(subprocess.check_output(command, env=environment, timeout=1800))
