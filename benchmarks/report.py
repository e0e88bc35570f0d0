"""Results as Markdown tables, JSON and a plot."""

import dataclasses
import json
import pathlib
from collections.abc import Sequence
from typing import Any

from benchmarks.harness import Comparison


@dataclasses.dataclass(frozen=True)
class Machine:
    """Measured limits. A copy's bandwidth counts the bytes read and the bytes written."""

    description: str
    copy_bytes_per_second: float
    matmul_flops_per_second: float
    traffic: str = "copy"
    """Or "read", if the bandwidth is that of a copy's reading half alone."""


@dataclasses.dataclass(frozen=True)
class Section:
    """One table: its `rows`, or else one for each comparison. Those have the same contenders."""

    title: str
    comparisons: Sequence[Comparison] = ()
    machine: Machine | None = None
    rows: Sequence[dict[str, str]] = ()
    note: str = ""
    with_tflops: bool = False


def markdown(section: Section) -> str:
    rows = section.rows or [_row(one, section) for one in section.comparisons]
    table = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    lines = [f"### {section.title}", "", *(f"| {' | '.join(cells)} |" for cells in table), ""]
    if machine := section.machine:
        lines += [
            f"{machine.description}. "
            f"A {machine.traffic} moves {machine.copy_bytes_per_second / 1e9:,.1f} GB/s "
            f"and a dense matmul reaches {machine.matmul_flops_per_second / 1e9:,.0f} GFLOPS.",
            "",
        ]
    if section.note:
        lines += [section.note, ""]
    notes = dict.fromkeys(note for one in section.comparisons for note in _notes(one))
    return "\n".join([*lines, *notes]).rstrip() + "\n"


def _row(comparison: Comparison, section: Section) -> dict[str, str]:
    row = {"Work": comparison.workload}
    row |= {name: time_of(comparison, name) for name in comparison.contenders}
    row["Best peer / ours"] = f"{comparison.speedup:.2f}x" if comparison.speedup else "-"
    if section.with_tflops:
        ours = comparison.ours
        row["TFLOPS"] = f"{comparison.flops / ours.median / 1e12:,.0f}" if ours else "-"
    return row | {name: percent(each) for name, each in shares(comparison, section.machine).items()}


def time_of(comparison: Comparison, name: str) -> str:
    if timing := comparison.timings.get(name):
        return f"{milliseconds(timing.median)} ±{timing.spread:.0%}"
    return "missing" if name in comparison.missing else "wrong"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def shares(comparison: Comparison, machine: Machine | None) -> dict[str, float | None]:
    """What ours reaches of the machine's bandwidth, and of its matmul rate."""
    if machine is None:
        return {}
    floors = {
        f"Of {machine.traffic} bandwidth": comparison.bytes_moved / machine.copy_bytes_per_second,
        "Of matmul rate": comparison.flops / machine.matmul_flops_per_second,
    }
    ours = comparison.ours
    return {name: floor / ours.median if ours and floor else None for name, floor in floors.items()}


def _notes(comparison: Comparison) -> list[str]:
    missing = [f"- {name} is missing: {why}" for name, why in comparison.missing.items()]
    where = comparison.workload
    return missing + [
        f"- {name} is wrong on {where}: {why}" for name, why in comparison.wrong.items()
    ]


def without_timings(section: Section) -> Section:
    """Only whether each contender was right, for a rehearsal."""
    rows = [
        {"Work": one.workload, "Contender": name, "Result": _verdict(one, name)}
        for one in section.comparisons
        for name in one.contenders
    ]
    return Section(f"Rehearsal, not timed. {section.title}", rows=rows)


def _verdict(comparison: Comparison, name: str) -> str:
    if name in comparison.missing:
        return f"missing: {comparison.missing[name][:100]}"
    return f"wrong: {comparison.wrong[name]}" if name in comparison.wrong else "right"


def milliseconds(seconds: float) -> str:
    value = seconds * 1e3
    return f"{value:,.0f} ms" if value >= 100 else f"{value:#.3g} ms"


def write_json(sections: Sequence[Section], path: pathlib.Path) -> None:
    def describe(section: Section) -> dict[str, Any]:
        fields = dataclasses.asdict(section)
        for entry, comparison in zip(fields["comparisons"], section.comparisons, strict=True):
            entry |= {"speedup": comparison.speedup, "shares": shares(comparison, section.machine)}
        return fields

    # A run may be killed at any moment, and half a file would lose the earlier tables.
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps([describe(section) for section in sections], indent=2), "utf-8")
    draft.replace(path)


def write_plot(sections: Sequence[Section], path: pathlib.Path) -> None:
    """One panel for each section of comparisons, with a mark for each contender's median."""
    from matplotlib.figure import Figure

    sections = [section for section in sections if section.comparisons]
    heights = [1.6 + 0.3 * len(section.comparisons) for section in sections]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    panels = figure.subplots(len(sections), squeeze=False, height_ratios=heights)
    for section, (axes,) in zip(sections, panels, strict=True):
        _plot_section(section, axes)
    figure.savefig(path, dpi=120)


def _plot_section(section: Section, axes: Any) -> None:
    for place, name in enumerate(section.comparisons[0].contenders):
        timed = [
            (y, c.timings[name]) for y, c in enumerate(section.comparisons) if name in c.timings
        ]
        axes.errorbar(
            [timing.median * 1e3 for _, timing in timed],
            [y for y, _ in timed],
            xerr=[timing.median * timing.spread * 1e3 for _, timing in timed],
            fmt="o" if place else "D",
            label=name if timed else f"{name} (not timed)",
        )
    workloads = [comparison.workload for comparison in section.comparisons]
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set(title=section.title, xlabel="ms", xscale="log", ylim=(len(workloads) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
