"""Builds, tests and times jax_megamoe on a Hopper machine with no network."""

import argparse
import contextlib
import csv
import math
import os
import pathlib
import resource
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence

from hardware import record, runner, steps

_GPU_FIELDS = ("index", "uuid", "name", "driver_version", "memory.total", "power.limit")
_MARGIN_S = 5  # For starting, and for stopping the last step.


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.prepare:
        return _download_wheels()
    gpus = [] if args.rehearse else _gpus()
    with tempfile.TemporaryDirectory() as scratch:
        ids = [gpu["uuid"] for gpu in gpus]
        out, granite = args.out.resolve(), args.granite and args.granite.resolve()
        setting = steps.Setting(out, pathlib.Path(scratch), ids, args.rehearse, granite)
        try:
            chosen = _choose(steps.all_steps(setting), args.steps, args.skip)
        except ValueError as error:
            parser.error(str(error))
        if not gpus and not args.rehearse:
            parser.error("nvidia-smi finds no GPU here; --rehearse runs the steps without one")
        if chosen and chosen[0].name == "build" and (lacking := _lacking_wheels()):
            names = ", ".join(lacking)
            parser.error(f"wheels/ lacks {names}: run --prepare where there is a network")
        budget_s = 60 * args.minutes - _MARGIN_S
        return _run(chosen, record.Record(args.out, gpus, args.rehearse), budget_s)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m hardware", description=__doc__)
    parser.add_argument(
        "steps", nargs="*", help="by default all but ncu; see docs/internals/hardware.md"
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="STEP")
    parser.add_argument("--out", type=pathlib.Path, default="results/hardware", help="a folder")
    parser.add_argument("--minutes", type=float, default=math.inf, help="for the whole run")
    parser.add_argument(
        "--granite", type=pathlib.Path, metavar="FOLDER", help="by default the Hugging Face cache's"
    )
    parser.add_argument("--prepare", action="store_true", help="only download packages to wheels/")
    parser.add_argument("--rehearse", action="store_true", help="use the interpreter, not a GPU")
    return parser


def _choose(known: list[runner.Step], wanted: list[str], skipped: list[str]) -> list[runner.Step]:
    names = [step.name for step in known]
    if unknown := [name for name in wanted + skipped if name not in names]:
        raise ValueError(f"steps must be among {', '.join(names)}, got {', '.join(unknown)}")
    wanted = wanted or [name for name in names if name not in steps.OPTIONAL]
    return [step for step in known if step.name in wanted and step.name not in skipped]


def _run(chosen: list[runner.Step], results: record.Record, budget_s: float) -> int:
    at_once = max(1, steps.CORES // 2)
    with contextlib.closing(runner.run_steps(chosen, budget_s, at_once)) as finished:
        for result in finished:
            results.add(result)
            print(record.progress(result), flush=True)
    print(results.summary())
    return int(not results.all_is_well)


def _gpus() -> list[dict[str, str]]:
    """Those that CUDA_VISIBLE_DEVICES allows. Asking JAX would tie up one of them."""
    query = ["nvidia-smi", f"--query-gpu={','.join(_GPU_FIELDS)}", "--format=csv,noheader"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        query.append(f"--id={visible}")
    try:
        listing = subprocess.check_output(query, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return list(csv.DictReader(listing.splitlines(), _GPU_FIELDS, skipinitialspace=True))


def _lacking_wheels() -> list[str]:
    carried = {wheel.name.split("-")[0].replace("_", "-") for wheel in steps.WHEELS.glob("*.whl")}
    return [package for package in steps.missing_packages() if package not in carried]


def _download_wheels() -> int:
    project = tomllib.loads((runner.ROOT / "pyproject.toml").read_text("utf-8"))
    build, package = project["tool"]["scikit-build"]["build"], project["project"]
    needed = [*build["requires"], *package["dependencies"]]
    pins = [pin for pin in needed if pin.startswith(tuple(steps.CARRIED))]
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", steps.WHEELS]
    return subprocess.call([*download, *pins])


if __name__ == "__main__":
    # Steps end with this process, and a step that is aborted dumps no core.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.exit(main())
