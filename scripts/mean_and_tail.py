"""Draws mean E2E against TTFT p99: each rival as a point, and leastdelay's patience as a curve.

It needs matplotlib. Flags after the figure's path go to `warmlane compare`.
"""

import sys
from pathlib import Path

from matplotlib import pyplot

from harness import print_table
from rivals import BATCH, HOLDING, OURS, PLAIN, measure

PATIENCES = [0, 0.25, 0.5, 1, 2, 4]


def main() -> None:
    trace, path, flags = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    dial = [f"{OURS}-{patience}" for patience in PATIENCES]
    figures = measure(trace, [*dial, BATCH, *PLAIN, *HOLDING], flags)
    points = {
        name: (own["ttft_p99"] / 1000, own["e2e_mean"] / 1000) for name, own in figures.items()
    }
    rows = ([name, f"{tail:.1f}", f"{mean:.1f}"] for name, (tail, mean) in points.items())
    print_table(["Policy", "TTFT p99, s", "Mean E2E, s"], rows)

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    for names, style, label in [
        (PLAIN, "oC7", "Rivals that never hold"),
        (HOLDING, "sC1", "Rivals that hold; -N is a tuned setting"),
        (dial, "o-C0", f"{OURS}, by patience"),
        ([BATCH], "DC0", BATCH),
    ]:
        axes.plot(*zip(*(points[name] for name in names), strict=True), style, label=label)
    labelled: list[tuple[float, float]] = []
    width, height = (max(axis) for axis in zip(*points.values(), strict=True))
    for name in sorted([*dial, *PLAIN, *HOLDING], key=lambda name: -points[name][1]):
        x, y = points[name]
        # Those with shorter tails than ours are labelled to the left, clear of the curve.
        is_left = x < points[dial[1]][0] and name not in dial
        x = width / 50 if is_left else x + width / 40
        while any(abs(x - a) < width / 10 and abs(y - b) < height / 28 for a, b in labelled):
            y -= height / 200
        labelled.append((x, y))
        text = "1, the default" if name == f"{OURS}-1" else name.removeprefix(f"{OURS}-")
        line = {"arrowstyle": "-", "color": "0.8", "shrinkB": 4, "relpos": (int(is_left), 0.5)}
        axes.annotate(text, points[name], (x, y), va="center", arrowprops=line)
    axes.set(
        xlabel="TTFT p99, s", ylabel="Mean E2E, s", xlim=(0, 1.2 * width), ylim=(0, 1.1 * height)
    )
    axes.set_title("Agents that outgrow the KV pools, simulated. Lower left is better", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
