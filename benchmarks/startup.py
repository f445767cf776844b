"""Seconds from the start of `headrace serve` to its first token, with real files and a tokenizer.

It writes a random checkpoint of full size, which stays in the page cache, and serves it with empty
and then with warm kernel caches. Exits with 1 if those take over 40 and 15 seconds.

Usage: startup.py [SHAPE] [--folder FOLDER] [flags of headrace serve]
"""

import argparse
import http.client
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import numpy as np
from serving import write_tokenizer

Shapes = dict[str, tuple[int, ...]]

LIMITS = {"empty": 40, "warm": 15}
CACHES = ("TRITON_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH")
FAMILIES = ("llama", "qwen3", "qwen3_moe")
SHARD_BYTES = 1 << 30  # small enough to give each core a file
NOISE_ELEMENTS = (1 << 22) + 1  # repeated throughout; odd, so that rows differ
TIMEOUT = 300


def tensors_of(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, width = config["hidden_size"], config["head_dim"]
    queries, keys = (config[f"num_{kind}_heads"] * width for kind in ("attention", "key_value"))
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    if config["model_type"] != "llama":
        layer |= {"self_attn.q_norm": (width,), "self_attn.k_norm": (width,)}
    mlps, inner = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        mlps, inner = [f"mlp.experts.{e}" for e in range(experts)], config["moe_intermediate_size"]
        layer["mlp.gate"] = (experts, hidden)
    for mlp in mlps:
        layer |= {f"{mlp}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        layer[f"{mlp}.down_proj"] = (hidden, inner)
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for number in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{number}.{name}.weight", size) for name, size in layer.items())
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)


def write_shard(path: Path, shapes: Shapes, noise: memoryview) -> None:
    entries, size = {}, 0
    for name in sorted(shapes):  # as safetensors orders them
        span = [size, size := size + 2 * math.prod(shapes[name])]
        entries[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for done in range(0, size, len(noise)):
            file.write(noise[: size - done])


def write_model(shape: Path, folder: Path) -> int:
    """Returns the size of the weights."""
    config = json.loads(Path(shutil.copy(shape / "config.json", folder)).read_text())
    if config["model_type"] not in FAMILIES:
        sys.exit(f"Checkpoints can be written for {', '.join(FAMILIES)} only.")
    shards: dict[str, Shapes] = {}
    total = 0
    for name, size in tensors_of(config):
        shards.setdefault(f"model-{total // SHARD_BYTES:05}.safetensors", {})[name] = size
        total += 2 * math.prod(size)
    index = {"weight_map": {name: shard for shard, names in shards.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    floats = np.random.default_rng(0).standard_normal(NOISE_ELEMENTS, np.float32) / 50
    noise = memoryview((floats.view(np.uint32) >> 16).astype(np.uint16).tobytes())  # bfloat16
    with ThreadPoolExecutor() as pool:
        writes = [pool.submit(write_shard, folder / n, part, noise) for n, part in shards.items()]
        write_tokenizer(folder, config["vocab_size"])
        for each in writes:
            each.result()
    return total


def relay(log: IO[str], started: float) -> None:
    """Print the server's log against this clock, without its progress bars."""
    for line in log:
        if line.strip() and "%|" not in line:
            print(f"{time.perf_counter() - started:7.2f}  {line.rstrip()}", flush=True)


def await_token(port: int, server: subprocess.Popen[str]) -> None:
    body = json.dumps({"prompt": "The water turns the wheel", "max_tokens": 4, "stream": True})
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        while not connection.sock:
            try:
                connection.connect()
            except ConnectionRefusedError:
                if server.poll() is not None:
                    raise
                time.sleep(0.02)
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        if b'"choices"' not in (line := connection.getresponse().readline()):
            sys.exit(f"The server answered {line!r}")


def first_token(model: Path, caches: Path, flags: list[str]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "headrace", "serve", str(model), f"--port={port}"]
    environment = os.environ | {name: str(caches / name) for name in CACHES}
    started = time.perf_counter()
    with subprocess.Popen(
        [*command, "--log-level=debug", *flags], env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        printing = threading.Thread(target=relay, args=(server.stderr, started))
        printing.start()
        try:
            await_token(port, server)
            return time.perf_counter() - started
        finally:
            server.terminate()
            printing.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("shape", nargs="?", default="llama-3.1-8b", help="a folder under shapes/")
    parser.add_argument("--folder", help="where to write the checkpoint, which is then removed")
    arguments, flags = parser.parse_known_args()
    seconds = {}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as model:
        started = time.perf_counter()
        size = write_model(Path(__file__).parent / "shapes" / arguments.shape, Path(model))
        print(f"Wrote {size / 1e9:.1f} GB in {time.perf_counter() - started:.1f} s")
        with tempfile.TemporaryDirectory() as caches:
            for state in LIMITS:
                print(f"With {state} kernel caches:", flush=True)
                seconds[state] = first_token(Path(model), Path(caches), flags)
    for state, limit in LIMITS.items():
        print(f"First token with {state} kernel caches: {seconds[state]:.1f} s (limit: {limit})")
    return int(any(seconds[state] > limit for state, limit in LIMITS.items()))


if __name__ == "__main__":
    sys.exit(main())
