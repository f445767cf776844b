"""A replay must do what the step would have done."""

import pytest
import torch

from headrace.platforms.cpu.native import recording
from headrace.platforms.cpu.native.recording import Recorder
from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import run, start_engine
from tests.ops.cases import random_tensor


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("count", [1, 5])
def test_kernels_and_pytorch_between_them_follow_their_inputs(c_ops, threads, count):
    threads(count)  # which may be more than there are cores
    weight, scale = c_ops.pack_linear(random_tensor(96, 96) / 10, None), random_tensor(96)
    x, order, y = torch.empty(3, 96), torch.tensor([2, 0, 1]), torch.empty(3, 96)

    def work():
        hidden = x[order]
        for layer in range(20):
            hidden = c_ops.linear(c_ops.rms_norm(hidden, scale, 1e-6), weight)
            if layer % 7 == 0:
                hidden = hidden.T.contiguous().T.sort(dim=0).values.add_(x)
        y.copy_(hidden)

    recorder = Recorder()
    x.copy_(random_tensor(3, 96))
    replay = recorder.run(work)
    recorder.run(lambda: c_ops.linear(c_ops.linear(x, weight), weight))  # shares its buffers
    for seed in range(1, 30):
        x.copy_(random_tensor(3, 96, seed=seed))
        order.copy_(order.roll(1))
        replay()
        replayed = y.clone()
        work()
        assert torch.equal(replayed, y)


def test_a_long_step_reuses_a_few_buffers(c_ops):
    weight, recorder = c_ops.pack_linear(torch.eye(16), None), Recorder()
    first = torch.ones(1, 16)

    def work():
        x = first
        for _ in range(50):
            x = c_ops.linear(x, weight)

    assert recorder.run(work)
    assert sum(map(len, recorder._free.values())) == 2


def test_recordings_stop_at_a_bound_on_what_they_hold(monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES", 100_000)
    recorder, x, y = Recorder(), torch.ones(1000), torch.empty(1000)

    def work():
        y.copy_(sum([x] * 10))

    assert [recorder.run(work) is not None for _ in range(4)] == [True, True, False, False]
    assert recorder.held < 110_000
    assert y.eq(10).all()


@pytest.mark.parametrize(
    "reads",
    [
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.tensor([1.0, 2.0]),
        lambda x: torch.rand_like(x),
        lambda x: (x + 1).unsqueeze_(0),
    ],
)
def test_work_that_may_depend_on_values_has_no_replay(reads):
    x = torch.ones(2)
    assert Recorder().run(lambda: reads(x)) is None


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"family": "qwen3"}, {"dtype": "bfloat16"}),
        ({"family": "llama"}, {"dtype": "bfloat16", "quantization": "int4"}),
        ({"family": "gemma2", "head_dim": 32, "sliding_window": 9}, {"dtype": "float32"}),
        ({"family": "mixtral"}, {"dtype": "float32"}),
        ({"family": "mixtral"}, {"dtype": "bfloat16", "quantization": "int4"}),
        ({"family": "gpt_oss", "head_dim": 32, "num_local_experts": 4}, {"dtype": "bfloat16"}),
    ],
    ids=["native", "quantized", "rewired", "experts", "quantized experts", "rewired experts"],
)
def test_an_engine_gives_the_same_bits_as_when_eager(tmp_path, compiler, fields, settings):
    write_checkpoint(tmp_path, **fields)
    engines = [
        start_engine(tmp_path, device="cpu", enforce_eager=e, **settings) for e in (False, True)
    ]
    prompts = random_prompts(3, 70, 20, 9, 33)
    recorded, eager = (run(engine, prompts, 25, logprobs=3) for engine in engines)
    assert recorded == eager and max(len(answer.tokens) for answer in eager) == 25
    assert [bool(engine._runner._forward._recordings.replays) for engine in engines] == [
        True,
        False,
    ]


def test_linear_layers_that_onednn_runs_are_replayed_too(tmp_path, compiler, monkeypatch):
    monkeypatch.setattr("headrace.platforms.cpu.matmul.has_instructions", lambda dtype: True)
    test_an_engine_gives_the_same_bits_as_when_eager(tmp_path, compiler, {}, {"dtype": "float32"})
