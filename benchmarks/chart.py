"""Draws the README's chart from the file that `pytest benchmarks -m headline --benchmark-json FILE` writes."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import OURS, Row

CASE = ", batch 1, f16"
# From top to bottom: each contender's label and colour.
BARS = {
    OURS: ("cubepy, Vulkan", "#d9480f"),
    "ncnn": ("ncnn, Vulkan", "#6c7a89"),
    "ORT WebGPU": ("ONNX Runtime, WebGPU", "#6c7a89"),
    "PyTorch eager": ("PyTorch eager, CUDA", "#b8c2cc"),
    "PyTorch graph": ("PyTorch, CUDA graph", "#b8c2cc"),
}


def read(path):
    cases = json.loads(path.read_bytes())["benchmarks"]
    return [Row.from_json(fields) for case in cases for fields in case["extra_info"].get("rows", [])]


def draw(rows, path):
    contenders = [name for name in BARS if any(name in row.costs for row in rows)]
    labels, colours = zip(*map(BARS.get, contenders), strict=True)
    figure = Figure((1.9 + 2.3 * len(rows), 1.1 + 0.28 * len(contenders)), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), sharex=True, sharey=True, squeeze=False)[0], rows, strict=True):
        bars = axes.barh(labels, [1e3 * row.costs.get(name, 0) for name in contenders], 0.7, color=colours)
        axes.bar_label(bars, [row.figure(name) if name in row.costs else "not run" for name in contenders], padding=3)
        axes.set_title(row.name.removesuffix(CASE), loc="left", fontsize="medium", fontweight="bold")
        axes.set(xticks=[], xmargin=0.4, ylim=(len(contenders) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    caption = f"One call at batch 1 in f16, with upload and read-back, on {rows[0].device}. Shorter is faster."
    figure.supxlabel(caption, fontsize="small")
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cubepy"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="the SVG or PNG file to write")
    options = parser.parse_args()
    rows = [row for row in read(options.results) if row.kind == "vulkan" and row.name.endswith(CASE)]
    if not rows:
        parser.error(f"{options.results} has no network at batch 1 in f16 on vulkan")
    draw(rows, options.chart)


if __name__ == "__main__":
    main()
