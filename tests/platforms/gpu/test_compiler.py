"""Kernels are compiled together at start-up, and none afterwards."""

import gc
import logging
import random
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.matching import run, start_engine

triton = pytest.importorskip("triton")
tl = triton.language

from headrace.platforms.gpu.compiler import TritonCompiler  # noqa: E402
from headrace.platforms.gpu.dry_run import Blanks  # noqa: E402

SHAPES = Path(__file__).parents[3] / "benchmarks" / "shapes"


def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


@pytest.fixture
def rig(monkeypatch, tmp_path):
    """Triton, for a GPU that need not be there. The rehearsal launches two variants of a kernel."""
    launchers, held = [], []
    driver = SimpleNamespace(
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: launchers.append(threading.current_thread()),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.knobs.compilation, "listener", None)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = triton.runtime.JITFunction(fill)

    def prepare(stand_in):
        weights = torch.zeros(1)
        held.append(weakref.ref(weights))
        return lambda: [stand_in.record(lambda v=v: kernel[(1,)](weights, v)) for v in (1, 2, 1)]

    compiler = TritonCompiler(SimpleNamespace(description="card", free_memory=int))
    return SimpleNamespace(**locals())


def test_a_rehearsal_compiles_each_variant_once_and_later_ones_are_reported(rig, caplog):
    for _ in range(2):  # the second start finds the stamp
        with rig.compiler.working("model", rig.prepare):
            assert [weights() for weights in rig.held] == [None]
    assert len(rig.launchers) == 2 and threading.current_thread() not in rig.launchers
    rig.compiler.report_stalls()
    with caplog.at_level(logging.WARNING, "headrace"):
        for value in (1, 2):
            rig.kernel.warmup(torch.zeros(1), value, grid=(1,))
        assert not caplog.messages
        rig.kernel.warmup(torch.zeros(1), 3, grid=(1,))
    assert "A step waited while fill was compiled" in caplog.text


@pytest.mark.parametrize("fault", ["an older Triton", "a failed rehearsal"])
def test_a_fault_leaves_triton_as_it_was(rig, monkeypatch, fault):
    launch, loaded = triton.runtime.JITFunction.run, []
    if fault == "an older Triton":
        monkeypatch.delattr(triton, "AsyncCompileMode")
    with rig.compiler.working("model", lambda stand_in: lambda: 1 / 0):
        loaded.append(triton.runtime.JITFunction.run)
    assert loaded == [launch]


def test_unwritten_indices_are_harmless():
    table, wild = torch.arange(1.0, 5.0), torch.tensor([99, -99])
    with torch.inference_mode(), Blanks():
        assert table.new_empty(1000).count_nonzero() == 0
        for found in (table[wild], table.index_select(0, wild), table.gather(0, index=wild)):
            assert found.tolist() == [1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("qwen3-0.6b", {}),
        ("qwen3-0.6b", {"kernels": "portable", "model_impl": "transformers"}),
        ("qwen3-0.6b", {"quantization": "fp8"}),
        ("qwen3-0.6b", {"enable_lora": True, "max_num_batched_tokens": 1536}),
        ("qwen3-30b-a3b", {}),
        ("qwen3-0.6b", {"deterministic": True}),
        ("qwen3-0.6b", {"speculative_config": {"method": "suffix"}}),
    ],
    ids=["tuned", "rewired", "fp8", "adapters", "experts", "deterministic", "speculating"],
)
def test_no_request_waits_for_a_kernel(shape, settings, caplog, monkeypatch, tmp_path):
    caplog.set_level(logging.DEBUG, "headrace")
    monkeypatch.setattr(TritonCompiler, "_stamp", lambda self, key: tmp_path / "stamp")
    for kernel in gc.get_objects():  # or earlier tests would have done this engine's work
        if issubclass(type(kernel), triton.runtime.JITFunction):
            kernel.device_caches.clear()
    layers = 2 if "enable_lora" in settings else 1  # the last one's MLP sees few of the tokens
    engine = start_engine(
        SHAPES / shape, load_format="dummy", hf_overrides={"num_hidden_layers": layers},
        block_size=None, max_num_seqs=None, max_model_len=10_000, kv_cache_memory_bytes=256 << 20,
        **{"max_num_batched_tokens": None} | settings,
    )  # fmt: skip
    assert "Found" in caplog.text and "Not compiled ahead" not in caplog.text
    assert triton.knobs.compilation.listener is not None
    source = random.Random(0)
    alone = [[size] for size in (1, 2, 3, 15, 16, 17, 63, 200, 999, 1024, 1025, 2500, 4096, 9000)]
    together = [[1] * rows for rows in (2, 3, 16, 33, 200, 512, 600)]
    mixed = [[source.randrange(1, 400) for _ in range(rows)] for rows in (2, 9, 16, 70)]
    asks = [{}, {"logprobs": 5, "prompt_logprobs": 2}]
    for lengths in [*alone, *together, *mixed]:
        for fields in asks:
            run(engine, [source.choices(range(10_000), k=n) for n in lengths], 3, **fields)
    assert [message for message in caplog.messages if "A step waited" in message] == []
