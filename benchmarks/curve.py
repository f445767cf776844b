"""Throughput against p99 latency over HTTP, under Poisson arrivals.

    curve.py run LOG [--shape SHAPE] [--plot FILE]    a server with dummy weights
    curve.py draw LOG... --plot FILE                  a line for each log, named after its file

A log is what `headrace bench --request-rates ... --json` prints. Drawing needs matplotlib.
"""

import argparse
import sys
from pathlib import Path

import msgspec
from serving import served

from headrace.bench.chart import draw_curves
from headrace.bench.online import bench_server
from headrace.bench.report import SWEEP_HEADER, Report
from headrace.bench.workload import Sweep, Workload
from headrace.errors import HeadraceError

RATES = (40, 90, 140, 190, 230, 300)  # by its roofline, qwen3-0.6b on an H100 serves under 300


def run(arguments: argparse.Namespace) -> None:
    (log,) = arguments.logs
    lengths = {"input_len": arguments.input_len, "output_len": arguments.output_len}
    runs = Sweep(
        request_rates=tuple(arguments.request_rates), seconds_per_rate=arguments.seconds_per_rate
    ).runs(Workload(**lengths))
    shape = Path(__file__).parent / "shapes" / arguments.shape
    with log.open("wb", buffering=0) as lines, served(shape, "--log-level=warning") as url:

        def tell(report: Report) -> None:
            lines.write(msgspec.json.encode(report) + b"\n")
            print(report.row(), flush=True)

        # Untimed, so that the first rate does not pay for a cold server.
        burst = Workload(input_len=arguments.input_len, output_len=8)
        bench_server([burst], lambda report: print(SWEEP_HEADER), url)
        bench_server(runs, tell, url)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("action", choices=["run", "draw"])
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--shape", default="qwen3-0.6b", help="a folder under shapes/")
    parser.add_argument("--request-rates", nargs="+", type=float, default=RATES)
    parser.add_argument("--seconds-per-rate", type=float, default=20)
    parser.add_argument("--input-len", type=int, default=512)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--title", default="")
    arguments = parser.parse_args()
    if arguments.action == "draw" and not arguments.plot:
        parser.error("draw needs --plot")
    if arguments.action == "run":
        if len(arguments.logs) > 1:
            parser.error("run writes one log")
        run(arguments)
    if arguments.plot:
        decode = msgspec.json.Decoder(Report).decode_lines
        sweeps = {log.stem: decode(log.read_bytes()) for log in arguments.logs}
        draw_curves(arguments.plot, sweeps, arguments.title)


if __name__ == "__main__":
    try:
        main()
    except (HeadraceError, OSError, msgspec.DecodeError) as error:
        sys.exit(f"error: {error}")
