"""Throughput over many LoRA adapters as a share of the base's, and a sweep of the kernels' tiles.

Weights and adapters are random. Both runs use one engine, so they differ in nothing else.

Usage: lora.py throughput [--shape llama-3.1-8b] [--adapters 32] [--rank 16] [--workloads mixed]
       lora.py sweep [--compile-only]
"""

import argparse
import json
import tempfile
import time
from itertools import accumulate
from pathlib import Path

import torch
import workloads
from safetensors.torch import save_file

from headrace import LLM, LoRARequest, SamplingParams
from headrace.ops.lora import LoraWeights

SHAPES = Path(__file__).parent / "shapes"
SWEPT_TOKENS, SWEPT_LAYERS = (64, 256, 8192), 4  # the layers' adapters together overflow the L2
SHRINKS = [(512, 128, 2), (512, 256, 4), (256, 128, 2), (1024, 256, 2), (512, 128, 1)]
EXPANDS = [(256, 4), (128, 2), (256, 2), (512, 4), (512, 8)]


def linears(shape: str) -> tuple[list[tuple[int, dict[str, int]]], int]:
    """A block's joined layers, each as its inputs and its parts' outputs, and the depth."""
    config = json.loads((SHAPES / shape / "config.json").read_text())
    hidden, inner, heads = (
        config[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    width = config.get("head_dim") or hidden // heads
    queries, keys = heads * width, config["num_key_value_heads"] * width
    return [
        (hidden, {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}),
        (queries, {"self_attn.o_proj": hidden}),
        (hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}),
        (inner, {"mlp.down_proj": hidden}),
    ], config["num_hidden_layers"]


def write_adapters(root: Path, args: argparse.Namespace) -> list[LoRARequest]:
    """They share a file of weights. Their alphas differ, and so each has memory of its own."""
    (block, depth), tensors, requests = linears(args.shape), {}, []
    for layer in range(depth):
        for inputs, parts in block:
            for name, outputs in parts.items():
                for half, size in (("A", (args.rank, inputs)), ("B", (outputs, args.rank))):
                    key = f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight"
                    tensors[key] = (torch.randn(size) * 1e-3).bfloat16()
    save_file(tensors, root / "weights")
    for number in range(1, args.adapters + 1):
        (folder := root / str(number)).mkdir()
        (folder / "adapter_model.safetensors").hardlink_to(root / "weights")
        (folder / "adapter_config.json").write_text(
            json.dumps({"r": args.rank, "lora_alpha": number})
        )
        requests.append(LoRARequest(str(number), number, folder))
    return requests


def throughput(args: argparse.Namespace) -> None:
    settings = {"enable_lora": True, "max_loras": args.adapters, "max_lora_rank": args.rank}
    settings |= {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 16384}
    with tempfile.TemporaryDirectory() as root, LLM(SHAPES / args.shape, **settings) as llm:
        adapters = write_adapters(Path(root), args)

        def run(work: workloads.Workload, choices: list[LoRARequest | None]) -> float:
            fixed = {"temperature": work.temperature, "ignore_eos": True, "detokenize": False}
            params = [SamplingParams(max_tokens=n, **fixed) for n in work.output_lengths]
            loras = [choices[index % len(choices)] for index in range(len(params))]
            start = time.perf_counter()
            outputs = llm.generate(work.prompts, params, lora_request=loras, use_tqdm=False)
            assert [len(each.outputs[0].token_ids) for each in outputs] == work.output_lengths
            return round(time.perf_counter() - start, 3)

        count = 2 * args.adapters
        warm_up = workloads.Workload([[100 + i] * 200 for i in range(count)], [16] * count, 0.6)
        loading = run(warm_up, [None, *adapters])
        print(f"The adapters' first requests took {loading} s", flush=True)
        for name in args.workloads:
            adapted = run(workloads.build(name), adapters)
            print(f"{name} took {adapted} s with adapters", flush=True)
            base = run(workloads.build(name), [None])
            times = {"base_s": base, "adapted_s": adapted, "share": round(base / adapted, 3)}
            print("RESULT", json.dumps({"shape": args.shape, "workload": name} | times), flush=True)


def sweep(args: argparse.Namespace) -> None:
    """Microseconds for the two kernels of each of a block's layers, replayed from a graph."""
    from headrace.platforms.gpu import lora

    chained, on = torch.cuda.get_device_capability() == (9, 0), {"device": "cuda"}
    tilings = [lora.Tiling(*shrink, *EXPANDS[0]) for shrink in SHRINKS]
    tilings += [lora.Tiling(*SHRINKS[0], *expand) for expand in EXPANDS[1:]]
    torch.cuda.set_stream(torch.cuda.Stream())

    def measure(tokens: int, inputs: int, widths: list[int], tiling: lora.Tiling) -> float:
        *offsets, size = accumulate((args.rank * (inputs + width) for width in widths), initial=0)
        table = torch.tensor([[[at, args.rank] for at in offsets]] * args.adapters, **on)
        copies = max(SWEPT_LAYERS, 2**26 // (args.adapters * size))
        pools = torch.zeros(copies, args.adapters, size, dtype=torch.bfloat16, **on)
        x, y = pools.new_zeros(tokens, inputs), pools.new_zeros(tokens, sum(widths))
        plan = lora.plan_lora(torch.arange(tokens, **on).int() % args.adapters, args.adapters)

        def work() -> None:
            for pool in pools:
                weights = LoraWeights(pool, table, (0, *accumulate(widths)), args.rank)
                lora.add_lora(y, x, plan, weights, chained, tiling)

        work()
        if args.compile_only:
            return 0
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        work()
        graph.capture_end()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):
            for _ in range(5):
                graph.replay()
            event.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / (5 * copies)

    print("span, depth, warps, columns, warps | qkv, o, gate and up, down at", SWEPT_TOKENS)
    for tiling in tilings:
        block = [(inputs, [*parts.values()]) for inputs, parts in linears(args.shape)[0]]
        times = ([measure(tokens, *layer, tiling) for layer in block] for tokens in SWEPT_TOKENS)
        cells = (" ".join(f"{each:6.1f}" for each in row) for row in times)
        print(f"{tuple(tiling)!s:24}", *cells, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["throughput", "sweep"])
    parser.add_argument("--shape", default="llama-3.1-8b", help="a dense model under shapes/")
    parser.add_argument("--adapters", type=int, default=32)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--workloads", nargs="*", default=["mixed"])
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    (throughput if args.what == "throughput" else sweep)(args)


if __name__ == "__main__":
    main()
