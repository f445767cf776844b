"""`headrace bench`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from headrace.bench.chart import check_drawable, draw_curves
from headrace.bench.report import SWEEP_HEADER, Report
from headrace.bench.workload import Sweep, Workload
from headrace.cli.flags import checked, parse
from headrace.cli.target import DEFAULT_URL, Local, Remote, engine_to_load
from headrace.errors import HeadraceError


@dataclass(frozen=True)
class Flags:
    """Measure a running server, or a MODEL loaded here."""

    workload: Workload
    sweep: Sweep
    server: Remote
    engine: Local
    json: bool = False
    """Print each run's report as a line of JSON."""
    plot: Path | None = None
    """Draw throughput against p99 latency in this .svg or .png file. Needs matplotlib."""


def run(arguments: Sequence[str]) -> None:
    flags = parse("bench", Flags, arguments)
    runs = checked(Sweep, flags.sweep).runs(checked(Workload, flags.workload))
    engine = engine_to_load(flags.server, flags.engine)
    if flags.plot:
        check_drawable(flags.plot)
    reports: list[Report] = []

    def tell(report: Report) -> None:
        if flags.json:
            text = msgspec.json.encode(report).decode()
        elif flags.sweep.request_rates:
            text = report.row() if reports else f"{SWEEP_HEADER}\n{report.row()}"
        else:
            text = report.table()
        print(text, flush=True)
        reports.append(report)

    if engine:
        from headrace.bench.offline import bench_engine

        bench_engine(runs, tell, engine)
    else:
        from headrace.bench.online import bench_server

        server = flags.server
        bench_server(runs, tell, server.url or DEFAULT_URL, server.api_key, flags.engine.model)
    if flags.plot:
        draw_curves(flags.plot, {"": reports}, flags.engine.model)
    if failing := [report for report in reports if report.failed]:
        failed, sent = sum(r.failed for r in failing), sum(each.num_prompts for each in runs)
        raise HeadraceError(
            f"{failed} of {sent} requests failed. The first: {failing[0].first_error}"
        )
