"""How much traffic a number of H100s would take, each with a replica of a dense model.

A step costs a fixed time, a time for each token that it computes, and one for each token of context
that its answers read. Three measured workloads give the three; the fourth, `mixed`, checks them.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import workloads

HERE = Path(__file__).parent
MODELS = [("qwen3-0.6b", None), ("llama-3.1-8b", None), ("llama-3.1-8b", "fp8")]
GPUS = (8, 64, 256, 1000)
MEMORY, WORKING_MEMORY, SLOTS = 0.92 * 85e9, 4e9, 512  # bytes, bytes, and max_num_seqs


class Step(NamedTuple):
    """In seconds."""

    fixed: float
    per_token: float
    per_context: float

    def time_for(self, name: str) -> float:
        """Of a workload whose requests all start together."""
        work = workloads.build(name)
        pairs = list(zip(map(len, work.prompts), work.output_lengths, strict=True))
        tokens = sum(prompt + answer - 1 for prompt, answer in pairs)
        context = sum((answer - 1) * (prompt + answer / 2) for prompt, answer in pairs)
        steps = max(work.output_lengths) - 1
        return steps * self.fixed + tokens * self.per_token + context * self.per_context


def measured(shape: str, quantization: str | None) -> dict[str, float]:
    rows = map(json.loads, (HERE / "headrace-h100.jsonl").read_text().splitlines())
    own = (row for row in rows if (row["shape"], row["quantization"]) == (shape, quantization))
    return {row["workload"]: min(row["seconds"]) for row in own}


def fit(seconds: dict[str, float]) -> Step:
    names, units = ("single", "prefill", "long"), np.eye(3)
    counts = [[Step(*unit).time_for(name) for unit in units] for name in names]
    return Step(*np.linalg.solve(counts, [seconds[name] for name in names]))


def cache_tokens(shape: str, quantization: str | None) -> float:
    c = json.loads((HERE / "shapes" / shape / "config.json").read_text())
    hidden, layers = c["hidden_size"], c["num_hidden_layers"]
    head = c.get("head_dim") or hidden // c["num_attention_heads"]
    queries, keys = c["num_attention_heads"] * head, c["num_key_value_heads"] * head
    matrices = layers * hidden * (2 * queries + 2 * keys + 3 * c["intermediate_size"])
    tables = hidden * c["vocab_size"] * (1 if c.get("tie_word_embeddings") else 2)
    weights = matrices * (1 if quantization else 2) + 2 * tables
    return (MEMORY - WORKING_MEMORY - weights) / (layers * 2 * keys * 2)


def steady_state(step: Step, cache: float, traffic: argparse.Namespace) -> tuple[int, float]:
    """The most answers that one GPU can write at once, and the seconds between their tokens."""
    context = traffic.input_len + traffic.output_len / 2
    computed = 1 + traffic.input_len * (1 - traffic.hit_rate) / traffic.output_len
    each = computed * step.per_token + context * step.per_context
    batch = max(0, int(min((traffic.itl_ms / 1000 - step.fixed) / each, cache / context, SLOTS)))
    return batch, step.fixed + batch * each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input-len", type=int, default=2048)
    parser.add_argument("--output-len", type=int, default=256)
    parser.add_argument("--hit-rate", type=float, default=0.5, help="of prompt tokens")
    parser.add_argument("--itl-ms", type=float, default=25, help="the mean gap between tokens")
    parser.add_argument("--utilization", type=float, default=0.7, help="the rest is for bursts")
    traffic = parser.parse_args()
    costs = [
        "| Shape | Fixed | A token | A token of context | Error on `mixed` |",
        "|---" * 5 + "|",
    ]
    rates = [f"| Shape | Batch | ms a token | {' | '.join(f'{n:,} GPUs' for n in GPUS)} |"]
    rates.append("|---" * (3 + len(GPUS)) + "|")
    for model in MODELS:
        name, seconds = ", ".join(filter(None, model)), measured(*model)
        step = fit(seconds)
        error = step.time_for("mixed") / seconds["mixed"] - 1
        costs.append(
            f"| {name} | {step.fixed * 1e3:.2f} ms | {step.per_token * 1e6:.1f} µs "
            f"| {step.per_context * 1e9:.0f} ns | {error:+.0%} |"
        )
        batch, gap = steady_state(step, cache_tokens(*model), traffic)
        rate = traffic.utilization * batch / (gap * traffic.output_len)
        cells = " | ".join(f"{float(f'{rate * count:.2g}'):,.0f}" for count in GPUS)
        rates.append(f"| {name} | {batch} | {gap * 1e3:.0f} | {cells} |")
    print(*costs, "", "Requests a second:", *rates, sep="\n")


if __name__ == "__main__":
    main()
