"""Draws throughput against tail latency. matplotlib is loaded only when something is drawn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

from headrace.bench.report import Report
from headrace.errors import HeadraceError

# The background is clear, so each of these has a contrast of about 4 on both white and near-black.
INK, BLUE, ORANGE, GREEN, PURPLE = "#757b84", "#2f7fd6", "#cf5f12", "#27915a", "#a05fd0"
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": INK,
    "ytick.color": INK,
    "grid.color": INK,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "svg.hashsalt": "headrace",  # the same figures make the same file
}
UNDATED = {".svg": {"Date": None, "Creator": None}, ".png": {}}


def check_drawable(path: Path) -> None:
    """To be called before the measuring, which may be long."""
    if path.suffix not in UNDATED:
        raise HeadraceError(f"Cannot draw {path}: its name must end in {' or '.join(UNDATED)}.")
    if not path.parent.is_dir():
        raise HeadraceError(f"Cannot draw {path}: there is no folder {path.parent}.")
    if not find_spec("matplotlib"):
        raise HeadraceError(f"Cannot draw {path} without matplotlib: `pip install matplotlib`.")


@contextmanager
def drawing(path: Path, inches: tuple[float, float]) -> Iterator[Any]:
    """A figure, which is saved at the end."""
    check_drawable(path)
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=inches, dpi=150, layout="constrained")
        yield figure
        try:
            figure.savefig(path, transparent=True, metadata=UNDATED[path.suffix])
        except OSError as error:
            raise HeadraceError(f"Cannot write {path}: {error.strerror}.") from None


def draw_curves(path: Path, sweeps: Mapping[str, Sequence[Report]], title: str = "") -> None:
    """A line for each sweep, through its runs in the order of their rates."""
    with drawing(path, (9, 3.8)) as figure:
        panels = figure.subplots(1, 2, sharex=True)
        for axes, field, name in zip(
            panels, ("ttft_ms", "itl_ms"), ("first-token", "inter-token"), strict=True
        ):
            colors = cycle((BLUE, ORANGE, GREEN, PURPLE))
            for (label, reports), marker in zip(sweeps.items(), cycle("os^Dv")):
                _trace(axes, reports, field, label=label, color=next(colors), marker=marker)
            axes.set(xlabel="Output tokens a second", ylabel=f"p99 {name} latency (ms)")
            _scale(axes)
        panels[0].set_xlim(left=0)
        if len(sweeps) > 1:
            panels[0].legend()
        note = "Beside each point: the requests offered a second"
        figure.suptitle(f"{title}\n{note}".strip(), fontsize=10)


def _trace(axes: Any, reports: Sequence[Report], field: str, **style: str) -> None:
    runs = [report for report in reports if getattr(report, field)]
    runs.sort(key=lambda report: report.request_rate or float("inf"))
    points = [(report.output_tokens_per_s, getattr(report, field).p99) for report in runs]
    axes.plot([x for x, _ in points], [y for _, y in points], markersize=5, **style)
    for report, point in zip(runs, points, strict=True):
        text = f"{report.request_rate:g}" if report.request_rate else "all at once"
        text += f" ({report.failed} failed)" if report.failed else ""
        place = {"xytext": (-4, 5), "textcoords": "offset points", "ha": "right"}
        axes.annotate(text, point, fontsize=8, color=style["color"], **place)


def _scale(axes: Any) -> None:
    """Past saturation a queue grows without bound, and would flatten the rest on a linear axis."""
    axes.margins(0.08, 0.12)
    if axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    axes.grid()
