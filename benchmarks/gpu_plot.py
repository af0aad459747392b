"""Draws the ratios that `gpu_measure.py` found, as an SVG bar chart.

python benchmarks/gpu_plot.py FOLDER/results.json > docs/performance.svg
"""

import json
import sys
from html import escape

LABELS, UNIT, ROW, TOP = 250, 320, 24, 34  # pixels; a unit is the peer's speed


def chart(results):
    kernels = results["kernels"]
    width, height = LABELS + 2 * UNIT, TOP + ROW * len(kernels) + 10
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
    yield ' font-family="sans-serif" font-size="13">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="{LABELS}" y="20">Speed beside the peer, {escape(results["card"])}</text>'
    for row, kernel in enumerate(kernels):
        y, bar = TOP + row * ROW, round(kernel["ratio"] * UNIT)
        name = escape(kernel["name"])
        yield f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{name}</text>'
        yield f'<rect x="{LABELS}" y="{y}" width="{bar}" height="{ROW - 6}" fill="#3b76af"/>'
        note = f"{kernel['ratio']:.2f}× {escape(kernel['peer'])}"
        yield f'<text x="{LABELS + max(bar, UNIT) + 6}" y="{y + 14}">{note}</text>'
    yield f'<path d="M{LABELS + UNIT} {TOP - 4}V{height - 8}" stroke="black" stroke-dasharray="3"/>'
    yield "</svg>"


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        print("\n".join(chart(json.load(file))))
