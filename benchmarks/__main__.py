"""Runs jax_megamoe beside its peers, prints Markdown tables, and writes JSON and a plot."""

import argparse
import os
import pathlib
import pkgutil
import sys
from collections.abc import Sequence

import jax

from benchmarks import report
from benchmarks.goals import GOALS
from benchmarks.hopper.plan import REHEARSAL, SHORT

PARTS = {
    "cpu": {
        "layer": "benchmarks.cpu:layer",
        "kt-kernel": "benchmarks.kt:layer",
        "formats": "benchmarks.cpu:formats",
        "bandwidth": "benchmarks.bandwidth:one_token",
        "reference": "benchmarks.cpu:reference",
        "scaling": "benchmarks.cpu:scaling",
        "training": "benchmarks.training:step",
        "lora": "benchmarks.training:lora",
        "decode": "benchmarks.decode:decode",
        "exchanges": "benchmarks.exchanges:across_processes",
    },
    "gpu": {
        "hopper-layer": "benchmarks.hopper.layer:beside_peers",
        "hopper-formats": "benchmarks.hopper.sweep:formats",
        "hopper-ragged": "benchmarks.hopper.ragged:products",
        "hopper-training": "benchmarks.hopper.ragged:training_step",
        "hopper-exchanges": "benchmarks.hopper.exchanges:on_all_gpus",
        "hopper-gemm": "benchmarks.hopper.gemm:beside_cublas",
        "hopper-layer-sweep": "benchmarks.hopper.sweep:layer",
        "hopper-gemm-sweep": "benchmarks.hopper.sweep:gemms",
    },
}
"""By JAX backend. A part takes the seconds to spend on each timing, and yields `Section`s.

One for a GPU also takes a `Plan`.
"""

_ONLY_BY_NAME = {"hopper-layer-alone": "benchmarks.hopper.layer:alone"}
_BY_NAME = PARTS["cpu"] | PARTS["gpu"] | _ONLY_BY_NAME

_HELD_TO_AVX2 = {
    "BENCHMARK_INSTRUCTION_SET": "avx2",  # host.py reads it, in each process of a part.
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "KT_KERNEL_CPU_VARIANT": "avx2",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    rehearse, sections, comparisons = args.plan is REHEARSAL, [], []
    arguments = [0 if rehearse else args.seconds, *filter(None, [args.plan])]
    for name in args.parts:
        for section in pkgutil.resolve_name(_BY_NAME[name])(*arguments):
            comparisons += section.comparisons
            sections.append(report.without_timings(section) if rehearse else section)
            print(report.markdown(sections[-1]), flush=True)
            report.write_json(sections, args.out / "benchmarks.json")
        if name in GOALS and not rehearse:
            print("Goals:", *GOALS[name], "\n", flush=True)
    if args.plan:  # The hardware script needs no matplotlib, and no peer can fail it.
        return int(any(comparison.ours_failed for comparison in comparisons))
    if comparisons:
        report.write_plot(sections, args.out / "benchmarks.png")
    print(f"Results are in {args.out}/", file=sys.stderr)
    return int(any(comparison.wrong for comparison in comparisons))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(_BY_NAME)}; by default, those for this machine"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each timing")
    parser.add_argument("--out", type=pathlib.Path, default="results", help="folder for the files")
    parser.add_argument(
        "--avx2", action="store_true", help="hold us and the peers to it, but for llama.cpp's build"
    )
    plans = parser.add_mutually_exclusive_group()
    for flag, plan, meaning in (
        ("--short", SHORT, "Hopper parts on the hardware script's few shapes, with no plot"),
        ("--rehearse", REHEARSAL, "Hopper parts on the interpreter: checked, and not timed"),
    ):
        plans.add_argument(flag, action="store_const", dest="plan", const=plan, help=meaning)
    args = parser.parse_args(argv)
    if args.avx2:
        os.environ.update(_HELD_TO_AVX2)
    known = PARTS["gpu"] | _ONLY_BY_NAME if args.plan else _BY_NAME
    if unknown := [name for name in args.parts if name not in known]:
        parser.error(f"parts must be among {', '.join(known)}, got {', '.join(unknown)}")
    args.parts = args.parts or PARTS.get(
        "gpu" if args.plan else jax.default_backend(), PARTS["cpu"]
    )
    return args


if __name__ == "__main__":
    sys.exit(main())
