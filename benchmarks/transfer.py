"""The time to a long prompt's first token: computed, from host memory, and from another process.

A prefill and a decode engine share one device. Each has room for just one prompt, so every prompt
evicts the last. Exits with 1 if pages did not come, or host memory is not three times faster.
"""

import argparse
import hashlib
import os
import random
import secrets
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from headrace import LLM, SamplingParams
from headrace.config.transfer import SECRET

TARGET, ROUNDS, SPARE_TOKENS = 3.0, 3, 256
FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=1, detokenize=False)


def first_token(llm: LLM, prompt: list[int]) -> tuple[float, int, list[int]]:
    """The seconds that it took, the tokens that were not computed, and the answer."""
    time.sleep(0.1)  # for the last prompt's copies to end
    started = time.perf_counter()
    (output,) = llm.generate({"prompt_token_ids": prompt}, FIRST_TOKEN, use_tqdm=False)
    return time.perf_counter() - started, output.num_cached_tokens, output.outputs[0].token_ids


def hashing_rate() -> float:
    """GiB a second on one core. Both sides of a link hash all that crosses it."""
    content = os.urandom(1 << 25)
    started = time.thread_time()
    hashlib.sha256(content)
    return len(content) / 2**30 / (time.thread_time() - started)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(Path(__file__).parent / "shapes" / "llama-3.1-8b"))
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--token-bytes", type=int, default=131072, help="of the model's KV cache")
    options = parser.parse_args()
    length = options.tokens + SPARE_TOKENS
    cache_bytes = length * options.token_bytes

    os.environ[SECRET] = secrets.token_hex(32)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": length,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": cache_bytes,
        "gpu_memory_utilization": 0.45,
        "log_level": "warning",
    }
    producer = {
        "kv_transfer_config": {"kv_role": "kv_producer", "kv_port": port},
        "kv_offloading_size": (ROUNDS + 1) * cache_bytes / 2**30,
    }
    peers = {"kv_role": "kv_consumer", "prefill_peers": [f"127.0.0.1:{port}"]}
    with ThreadPoolExecutor() as starter:
        roles = producer, {"kv_transfer_config": peers}
        prefill, decode = starter.map(lambda role: LLM(options.model, **shared, **role), roles)

    draw = random.Random(0)
    prompts = [draw.choices(range(256), k=options.tokens) for _ in range(ROUNDS + 1)]
    # In this order, and the first of each is a warm-up.
    runs = {
        "Computed": [first_token(prefill, prompt) for prompt in prompts][1:],
        "From host memory": [first_token(prefill, prompt) for prompt in prompts][1:],
        "From a peer's host memory": [first_token(decode, prompt) for prompt in prompts][1:],
        "Computed by a peer": [first_token(decode, prompt[::-1]) for prompt in prompts][1:],
    }
    seconds = {name: statistics.median(each[0] for each in run) for name, run in runs.items()}
    cached = {name: min(each[1] for each in run) for name, run in runs.items()}
    print("| The prompt is | First token, ms | Tokens moved |\n|---|---|---|")
    for name in runs:
        print(f"| {name} | {seconds[name] * 1000:.1f} | {cached[name]} |")
    gain = seconds["Computed"] / seconds["From host memory"]
    moved = all(tokens >= options.tokens - SPARE_TOKENS for tokens in [*cached.values()][1:])
    same = [r[2] for r in runs["From host memory"]] == [
        r[2] for r in runs["From a peer's host memory"]
    ]
    print(f"Host memory is {gain:.1f} times faster. All moved: {moved}. Same tokens: {same}.")
    print(f"Each of {os.cpu_count()} cores hashes {hashing_rate():.2f} GiB a second.")
    return int(gain < TARGET or not moved or not same)


if __name__ == "__main__":
    sys.exit(main())
