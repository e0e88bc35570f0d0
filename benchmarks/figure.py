"""Draws the README's figure from the tables in docs/reference/performance.md."""

import pathlib
import re

import matplotlib
from matplotlib.figure import Figure

DOCS = pathlib.Path(__file__).parents[1] / "docs"

BARS = {
    "FP8 layer, 1 token, over transformers": ("Kernel beside transformers", "T = 1, uniform"),
    "FP8 layer, 512 tokens, over transformers": ("Kernel beside transformers", "T = 512, uniform"),
    "FP8 layer, 16 tokens, over kt-kernel": ("Kernel beside kt-kernel", "fp8 by bf16, T = 16"),
    "bf16 layer, 16 tokens, over kt-kernel": ("Kernel beside kt-kernel", "bf16 by bf16, T = 16"),
    "MXFP4 layer, 16 tokens, over kt-kernel": ("Kernel beside kt-kernel", "mxfp4 by bf16, T = 16"),
    "Granite in 8 bits, over llama.cpp": ("Decoding beside llama.cpp", "int8 beside Q8_0"),
    "Granite in 4 bits, over llama.cpp": ("Decoding beside llama.cpp", "int4 beside Q4_0"),
    "Training step in bf16, over transformers": ("Training", "T = 512"),
}
"""The section and the row of each."""


def speedup(page: str, section: str, row: str) -> float:
    below = page.partition(f"### {section}\n")[2]
    return float(re.findall(rf"^\| {row} \|.*? ([\d.]+)x \|", below, re.MULTILINE)[0])


def main() -> None:
    page = (DOCS / "performance.md").read_text("utf-8")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(BARS), [speedup(page, *place) for place in BARS.values()])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
