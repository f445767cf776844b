"""Measure Headrace beside llama.cpp on the same GGUF files; exit with 1 if a target is missed.

Build llama.cpp with GGML_NATIVE=ON, and name the folder that holds llama-batched-bench. The engines
take turns, on the same threads. Headrace's times are those of `LLM.generate`, sampling included;
llama.cpp's cover its forward passes alone. Both its kinds of attention run on the first file, and
the better in each cell serves for the rest.

One stream is also given as a share of the memory's bandwidth, taking a token to read its file once.

Usage: llama_cpp.py BIN FILE.gguf ... [--repeats N]
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from headrace import LLM, SamplingParams
from headrace.platforms.cpu.cores import allowed_cores
from headrace.platforms.cpu.native.build import FLAGS


class Cell(NamedTuple):
    requests: int
    prompt: int
    output: int
    plain_target: float
    quantized_target: float

    @property
    def tokens(self) -> int:
        return self.requests * (self.output if self.output > 1 else self.prompt)


CELLS = {
    "one stream": Cell(1, 4, 128, 1.3, 1.1),
    "prefill": Cell(1, 512, 1, 2, 0),
    "16 requests": Cell(16, 128, 128, 2, 1.5),
}
SATURATED = 0.85  # of the bandwidth: where llama.cpp reaches this, matching it is enough


def bandwidth() -> float:
    """Bytes a second that all the threads together can read."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("bandwidth.c"), Path(folder, "bandwidth")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, *FLAGS, "-pthread", source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(allowed_cores())]))


def ours(llm: LLM, cell: Cell) -> float:
    prompts = [random.choices(range(100, 1000), k=cell.prompt) for _ in range(cell.requests)]
    params = SamplingParams(temperature=0, max_tokens=cell.output, ignore_eos=True)
    started = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - started


def theirs(folder: Path, file: Path, cell: Cell, flash: str) -> float:
    # The prompt's own pass gives the first token.
    sizes = {"-npl": cell.requests, "-npp": cell.prompt, "-ntg": max(1, cell.output - 1)}
    options = sizes | {"-c": 4096, "-t": allowed_cores(), "-fa": flash, "--output-format": "jsonl"}
    words = [str(word) for option in options.items() for word in option]
    command = [str(folder / "llama-batched-bench"), "-m", str(file), *words]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    row = next(json.loads(line) for line in lines if line.startswith("{"))
    return row["t_pp"] + row["t_tg"] * (cell.output > 1)


def compare(
    llm: LLM, file: Path, cell: Cell, kinds: list[str], args: argparse.Namespace
) -> tuple[float, float]:
    """Each engine's best speed. Leaves only the better of llama.cpp's attentions in `kinds`."""
    runs = [(ours(llm, cell), theirs(args.bin, file, cell, k), k) for k in kinds * args.repeats]
    _, peer, kind = min(runs, key=lambda run: run[1])
    kinds[:] = [kind]
    return cell.tokens / min(runs)[0], cell.tokens / peer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="with bf16 in the names of plain ones")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    memory = bandwidth()
    print(f"Memory reads at {memory / 1e9:.1f} GB/s on {allowed_cores()} threads.\n")
    print("| File | Requests x (in, out) | Headrace | llama.cpp | Ratio | Target | Of bandwidth |")
    print("|---" * 7 + "|")
    met, attentions = True, {name: ["on", "off"] for name in CELLS}
    for file in args.files:
        with LLM(str(file), device="cpu", log_level="warning") as llm:
            ours(llm, CELLS["one stream"]._replace(output=4))
            for name, cell in CELLS.items():
                own, peer = compare(llm, file, cell, attentions[name], args)
                target = cell.plain_target if "bf16" in file.name.lower() else cell.quantized_target
                shares, most = "", memory / file.stat().st_size
                if name == "one stream":
                    shares = f"{own / most:.0%}, {peer / most:.0%}"
                    target = 1 if peer >= SATURATED * most else target
                met &= own >= target * peer
                verdict = f"{target or ''}{'' if own >= target * peer else ': missed'}"
                sizes = f"{cell.requests} x ({cell.prompt}, {cell.output})"
                figures = f"{own:.1f} | {peer:.1f} | {own / peer:.2f}"
                print(f"| {file.stem} | {sizes} | {figures} | {verdict} | {shares} |", flush=True)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
