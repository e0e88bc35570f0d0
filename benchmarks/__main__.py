"""Runs jax_megamoe beside its peers, prints Markdown tables, and writes JSON and a plot."""

import argparse
import pathlib
import pkgutil
import sys

import jax

from benchmarks import report

PARTS = {
    "cpu": {
        "layer": "benchmarks.cpu:layer",
        "kt-kernel": "benchmarks.kt:layer",
        "formats": "benchmarks.cpu:formats",
        "reference": "benchmarks.cpu:reference",
        "scaling": "benchmarks.cpu:scaling",
        "training": "benchmarks.training:step",
        "lora": "benchmarks.training:lora",
        "decode": "benchmarks.decode:decode",
    },
    "gpu": {
        "hopper-layer": "benchmarks.hopper.layer:beside_peers",
        "hopper-formats": "benchmarks.hopper.sweep:formats",
        "hopper-ragged": "benchmarks.hopper.ragged:products",
        "hopper-training": "benchmarks.hopper.ragged:training_step",
        "hopper-gemm": "benchmarks.hopper.gemm:beside_cublas",
        "hopper-layer-sweep": "benchmarks.hopper.sweep:layer",
        "hopper-gemm-sweep": "benchmarks.hopper.sweep:gemms",
    },
}
"""By JAX backend. A part takes the seconds to spend on each timing, and yields `Section`s."""


def main() -> int:
    parts = {name: part for group in PARTS.values() for name, part in group.items()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(parts)}; by default, those for this machine"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each timing")
    parser.add_argument("--out", type=pathlib.Path, default="results", help="folder for the files")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"parts must be among {', '.join(parts)}, got {', '.join(unknown)}")

    args.out.mkdir(parents=True, exist_ok=True)
    sections = []
    for name in args.parts or PARTS.get(jax.default_backend(), PARTS["cpu"]):
        for section in pkgutil.resolve_name(parts[name])(args.seconds):
            print(report.markdown(section), flush=True)
            sections.append(section)
            report.write_json(sections, args.out / "benchmarks.json")
    comparisons = [comparison for section in sections for comparison in section.comparisons]
    if comparisons:
        report.write_plot(sections, args.out / "benchmarks.png")
    print(f"Results are in {args.out}/", file=sys.stderr)
    return int(any(comparison.wrong for comparison in comparisons))


if __name__ == "__main__":
    sys.exit(main())
