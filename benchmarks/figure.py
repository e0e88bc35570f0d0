"""Draws the README's figure from the tables in docs/reference/performance.md."""

import pathlib
import re

import matplotlib
from matplotlib.figure import Figure

DOCS = pathlib.Path(__file__).parents[1] / "docs" / "reference"

_MODEL = "A whole model beside llama.cpp"
_LAYER = "The layer beside transformers"
_KT = "The layer beside kt-kernel"

BARS = {
    "Granite, a token in 8 bits, over llama.cpp": (_MODEL, "one token, int8 beside Q8_0"),
    "Granite, a token in 4 bits, over llama.cpp": (_MODEL, "one token, int4 beside Q4_0"),
    "Granite, a prompt in 4 bits, over llama.cpp": (_MODEL, "prompt, int4 beside Q4_0"),
    "FP8 layer, 1 token, over transformers": (_LAYER, "T = 1, uniform"),
    "FP8 layer, 512 tokens, over transformers": (_LAYER, "T = 512, uniform"),
    "FP8 layer, 1 token, over kt-kernel": (_KT, "fp8 by bf16, T = 1"),
    "MXFP4 layer, 1 token, over kt-kernel": (_KT, "mxfp4 by bf16, T = 1"),
    "Training step in bf16, over transformers": ("Training", "T = 512"),
}
"""The section and the row of each."""


def speedup(page: str, section: str, row: str) -> float:
    below = page.partition(f"## {section}\n")[2]
    return float(re.findall(rf"^\| {row} \|.*? ([\d.]+)x \|", below, re.MULTILINE)[0])


def main() -> None:
    page = (DOCS / "performance.md").read_text("utf-8")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(BARS), [speedup(page, *place) for place in BARS.values()])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
