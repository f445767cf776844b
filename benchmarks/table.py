"""Print the H100 table from the stored figures, and draw it. Drawing needs matplotlib.

With --run or --take, new figures first replace the stored ones, cell by cell.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from compare import Cell, best_seconds, ratios, read_cells, summary

from headrace.bench.chart import BLUE, INK, ORANGE, drawing
from headrace.errors import HeadraceError

HERE = Path(__file__).parent
ENGINES = ("headrace", "vllm")
PEER, CARD = "vLLM 0.26.0", "H100 80GB"
NOISE = 0.02  # between machines with the same card
LIMITS = (
    "Dummy weights, default settings. vLLM ran without FlashInfer, DeepGEMM or tuned expert tiles."
    f"\nA cell within the grey band, {NOISE:.0%} either way, is a tie."
)


def stored(engine: str) -> Path:
    return HERE / f"{engine}-h100.jsonl"


def take(log: str) -> int:
    """Stores the log's figures for the table's cells, and returns how many there were."""
    taken = 0
    for engine in ENGINES:
        rows = read_cells(stored(engine).read_text(), engine)
        new = {cell: row for cell, row in read_cells(log, engine).items() if cell in rows}
        stored(engine).write_text("".join(json.dumps(row) + "\n" for row in (rows | new).values()))
        taken += len(new)
    return taken


def run(engine: str, shapes: list[str]) -> None:
    for shape, quantization in models():
        if shape in shapes:
            command = [sys.executable, str(HERE / "bench.py"), engine, shape]
            command += ["--quantization", quantization] if quantization else []
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            print(done.stdout, end="", file=sys.stderr, flush=True)
            take(done.stdout)
            if done.returncode:
                raise HeadraceError(f"{engine} failed on {shape}. The cells before are stored.")


def models() -> list[tuple[str, str | None]]:
    return list(dict.fromkeys(cell[:2] for cell in best_seconds(stored("vllm"), "vllm")))


def seconds(value: float) -> str:
    return f"{value:.{3 if value < 4 else 2}f}"


def table(found: dict[Cell, float]) -> str:
    ours, theirs, roofline = (best_seconds(stored(name), name) for name in (*ENGINES, "roofline"))
    rows = [
        f"| {cell.model} | {cell.workload} | {seconds(ours[cell])} | {seconds(theirs[cell])} "
        f"| {ratio:.2f} | {roofline[cell]:.2f} |"
        for cell, ratio in found.items()
    ]
    header = f"| Shape | Workload | Headrace | {PEER} | Ratio | Roofline |\n" + "|---" * 6 + "|"
    return "\n".join([header, *rows, "", summary(found)])


def draw(found: dict[Cell, float], path: Path) -> None:
    """Bars grow from parity on a log axis, so a loss is as long as the same win."""
    ours, theirs = (best_seconds(stored(engine), engine) for engine in ENGINES)
    groups = list(dict.fromkeys(cell.model for cell in found))
    places = [row + 1.2 * groups.index(cell.model) for row, cell in enumerate(found)]
    left, right = min(0.85, min(found.values()) / 1.17), max(1.5, max(found.values()) * 1.15)
    with drawing(path, (8, 6.2)) as figure:
        axes = figure.subplots()
        beside = axes.get_yaxis_transform()  # x as a share of the axes, y as a row
        for place, (cell, ratio) in zip(places, found.items(), strict=True):
            color = INK if round(abs(ratio - 1), 2) <= NOISE else BLUE if ratio > 1 else ORANGE
            axes.barh(place, ratio - 1, left=1, height=0.7, color=color)
            side, offset = ("left", 4) if ratio >= 1 else ("right", -4)
            axes.annotate(
                f"{ratio:.2f}\N{MULTIPLICATION SIGN}", (ratio, place), (offset, 0),
                textcoords="offset points", ha=side, va="center", color=color, weight="bold",
            )  # fmt: skip
            for x, times in ((1.13, ours), (1.25, theirs)):
                text = f"{seconds(times[cell])} s"
                axes.text(x, place, text, transform=beside, ha="right", va="center")
            if cell.model in groups:
                groups.remove(cell.model)
                axes.text(-0.11, place - 0.85, cell.model, transform=beside, weight="bold")
        for x, name in ((1.13, "Headrace"), (1.25, "vLLM")):
            axes.text(x, -0.85, name, transform=beside, ha="right", weight="bold")
        axes.axvspan(1 - NOISE, 1 + NOISE, color=INK, alpha=0.15, linewidth=0)
        axes.axvline(1, color=INK, linewidth=0.8)
        axes.set_xscale("log")
        ticks = (0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6)
        axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks])
        axes.set_yticks(places, [cell.workload for cell in found])
        axes.set(xlim=(left, right), ylim=(places[-1] + 0.8, -1.6))
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")
        means = summary(found).replace("x", "\N{MULTIPLICATION SIGN}")
        figure.suptitle(f"Headrace's speed as a multiple of {PEER}'s, on an {CARD}\n{means}")
        figure.supxlabel(LIMITS, fontsize=8.5)


def main() -> None:
    shapes = list(dict.fromkeys(shape for shape, _ in models()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="+", default=[], choices=ENGINES, help="on this machine")
    parser.add_argument("--shapes", nargs="+", default=shapes, choices=shapes, help="to run")
    parser.add_argument("--take", nargs="+", default=[], type=Path, help="output of bench.py")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs" / "h100.svg")
    parser.add_argument("--no-plot", action="store_true")
    arguments = parser.parse_args()
    for log in arguments.take:
        if not take(log.read_text()):
            raise HeadraceError(f"{log} has no cell of the table with default settings.")
    for engine in arguments.run:
        run(engine, arguments.shapes)
    found = ratios(stored("headrace"), stored("vllm"))
    print(table(found), flush=True)
    if not arguments.no_plot:
        draw(found, arguments.plot)


if __name__ == "__main__":
    try:
        main()
    except (HeadraceError, OSError) as error:
        sys.exit(f"error: {error}")
