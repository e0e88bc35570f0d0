"""Runs one part of the Hopper benchmark, and saves its tables as each is finished."""

import argparse
import pathlib
import sys
from collections.abc import Sequence

from benchmarks import report
from benchmarks.harness import Comparison
from benchmarks.hopper import gemm, layer, plan, ragged, sweep

PARTS = {
    "layer": layer.alone,
    "formats": sweep.formats,
    "ragged": ragged.products,
    "training": ragged.training_step,
    "gemm": gemm.beside_cublas,
    "layer-sweep": sweep.layer,
    "gemm-sweep": sweep.gemms,
    "peers": layer.beside_peers,
}

_SECONDS = 0.06  # Six bursts or so.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m hardware.measure", description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("json", type=pathlib.Path)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args(argv)

    sections, wrong = [], False
    arguments = (0, plan.REHEARSAL) if args.rehearse else (_SECONDS, plan.SHORT)
    for section in PARTS[args.part](*arguments):
        wrong |= any(map(_ours_went_wrong, section.comparisons))
        sections.append(_without_timings(section) if args.rehearse else section)
        print(report.markdown(sections[-1]))
        # The step may be killed at any moment, and half a file would lose the earlier tables.
        report.write_json(sections, draft := args.json.with_suffix(".draft"))
        draft.replace(args.json)
    return int(wrong)


def _ours_went_wrong(comparison: Comparison) -> bool:
    """In a sweep, every contender is ours."""
    names = comparison.contenders
    ours = names if names[0] == sweep.DEFAULT else names[:1]
    return any(name not in comparison.timings for name in ours)


def _without_timings(section: report.Section) -> report.Section:
    rows = [
        {"Work": one.workload, "Contender": name, "Result": _verdict(one, name)}
        for one in section.comparisons
        for name in one.contenders
    ]
    return report.Section(f"Rehearsal, not timed. {section.title}", rows=rows)


def _verdict(comparison: Comparison, name: str) -> str:
    if name in comparison.missing:
        return f"missing: {comparison.missing[name][:100]}"
    return f"wrong: {comparison.wrong[name]}" if name in comparison.wrong else "right"


if __name__ == "__main__":
    sys.exit(main())
