"""Builds the program that runs the cases, from what the package's own build has kept.

An editable install keeps each kernel file's PTX, the command that made it, and the library of
launch code that is in the module. So no kernel is compiled again, unless a fault is planted in it.
"""

import collections
import json
import os
import pathlib
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import jax_megamoe
from benchmarks import sass

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parents[1]
FFI = ROOT / "ffi"
OBJECTS = ROOT / "build" / "ptx"
MODULE = sass.built_module()
KEPT = MODULE and MODULE.parent / "_ptxas"
CXX = os.environ.get("CXX", "c++")
CORES = os.cpu_count()

needs_kept_build = pytest.mark.skipif(
    MODULE is None or not pathlib.Path(jax_megamoe.__file__).is_relative_to(ROOT / "jax_megamoe"),
    reason="only an editable install with the Hopper kernels keeps their PTX",
)


def kept_ptx():
    return sorted(KEPT.glob("*.ptx"))


def nvcc_command():
    """As the package's build compiles a kernel, up to the names of the files."""
    command = json.loads(kept_ptx()[0].with_suffix(".json").read_text())
    return command[: command.index("-MD")]


def includes(ffi=FFI):
    """The folders in which that command looks for headers, with `ffi` for the project's own."""
    command = nvcc_command()
    folders = [command[idx + 1] for idx, word in enumerate(command) if word == "-isystem"]
    return [f"-I{ffi}", f"-I{ffi}/sm90/cuda", *(w for f in folders for w in ("-isystem", f))]


def copy_with(folder, file, changes):
    """A copy of ffi/, in which `file` has each text replaced by what `changes` maps it to."""
    ffi = shutil.copytree(FFI, folder / "ffi")
    text = (ffi / file).read_text()
    for sound, faulty in changes.items():
        assert sound in text, f"{file} no longer has {sound!r}"
        text = text.replace(sound, faulty)
    (ffi / file).write_text(text)
    return ffi


def compile_to_ptx(source, ptx, ffi=FFI):
    nvcc, *options = nvcc_command()
    subprocess.run([nvcc, *includes(ffi), *options, "--ptx", source, "-o", ptx], check=True)
    return ptx


def link(program, *replacements):
    """`replacements` are sources or options that come ahead of the package's launch code."""
    nvcc = [word for word in nvcc_command() if word.endswith("nvcc") or word.startswith("-ccbin")]
    settings = {
        "BUILD": os.path.relpath(OBJECTS, HERE),
        "CXX": CXX,
        "NVCC": shlex.join(nvcc),
        "INCLUDES": shlex.join(includes()),
    }
    OBJECTS.mkdir(parents=True, exist_ok=True)
    assignments = [f"{name}={value}" for name, value in settings.items()]
    subprocess.run(["make", "--silent", f"--jobs={CORES}", *assignments], cwd=HERE, check=True)
    inputs = [*replacements, *OBJECTS.glob("*.o"), KEPT / "libsm90.a"]
    subprocess.run([CXX, "-std=c++20", *inputs, "-o", program], check=True)
    return program


class Outcome(NamedTuple):
    right: list[str]
    wrong: list[str]
    idle_wgmmas: dict[str, set[str]]
    """For each kernel that was launched, the places of the wgmmas that no case reached."""


def run(program, words=(), planted_ptx=(), **settings):
    """Runs the cases whose names hold all of `words`, shared among a process for each core."""
    command = [program, OBJECTS / "cutlass_gemms.ptx", *kept_ptx(), *planted_ptx, *words]

    def run_part(part):
        shared = settings | {"PART": part, "PARTS": CORES}
        environment = os.environ | {name: str(value) for name, value in shared.items()}
        return subprocess.check_output(command, env=environment, text=True, timeout=1800)

    lines = collections.defaultdict(list)
    with ThreadPoolExecutor(CORES) as pool:
        for line in "".join(pool.map(run_part, range(CORES))).splitlines():
            verdict, rest = line.split(" ", 1)
            lines[verdict].append(rest)
    idle_wgmmas = {}
    for kernel, *places in map(str.split, lines["launched"]):
        idle_wgmmas[kernel] = idle_wgmmas.get(kernel, set(places)) & set(places)
    return Outcome(lines["right"], lines["wrong"], idle_wgmmas)
