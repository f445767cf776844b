"""The prefix cache's hit rate under each routing policy, on conversations over four replicas.

The model is tiny and made up, since hits follow from the traffic and the caches' size.
"""

import json
import subprocess
import sys
from pathlib import Path

TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 10_000}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
TOKEN_BYTES = 2 * 32 * 4
ENGINE = [str(Path(__file__).parent / "shapes/llama-3.1-8b"), f"--hf-overrides={json.dumps(TINY)}"]
ENGINE += ["--load-format=dummy", "--skip-tokenizer-init", "--dtype=float32", "--device=cpu"]
ENGINE += ["--max-model-len=2048", "--data-parallel-size=4", "--log-level=warning"]
TRAFFIC = ["--num-prompts=576", "--num-turns=6", "--input-len=128", "--output-len=32"]
TRAFFIC += ["--random-prefix-len=256", "--prefix-repetition-num-prefixes=8"]
TRAFFIC += ["--max-concurrency=48", "--think-time=0.5"]


def bench(policy: str, cache_tokens: int) -> dict[str, float]:
    flags = [f"--data-parallel-routing={policy}", "--json"]
    flags += [f"--kv-cache-memory-bytes={cache_tokens * TOKEN_BYTES}"]
    command = [sys.executable, "-m", "headrace", "bench", *ENGINE, *TRAFFIC, *flags]
    return json.loads(subprocess.check_output(command))


if __name__ == "__main__":
    print("| Tokens in each cache | `round-robin` | `prefix` | Ideal |\n|---|---|---|---|")
    for tokens in (65_536, 16_384):
        turns, prefix = (bench(policy, tokens) for policy in ("round-robin", "prefix"))
        rates = turns["prefix_hit_rate"], prefix["prefix_hit_rate"], prefix["ideal_prefix_hit_rate"]
        print(f"| {tokens:,} |", *(f"{rate:.1%} |" for rate in rates), flush=True)
