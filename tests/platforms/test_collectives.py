"""Collectives inside a recorded step: gloo in the CPU's replay, and NCCL in a graph.

One rank is all that a group can have here, so its collectives change no number.
"""

from functools import partial

import pytest
import torch
from torch.distributed import HashStore

from headrace.config.engine import EngineConfig
from headrace.engine import core, loading
from headrace.ops.mesh import Mesh, Shard
from headrace.platforms import collectives, select_platform
from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import Reference, assert_matches, run, start_engine

pytestmark = pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "Gloo"), pytest.param("gpu", "NCCL", marks=pytest.mark.gpu)]
)


def lone_group(platform, backend):
    number = collectives.open_group(platform.device, HashStore(), collectives.Seat(0, 1, 1), 0, 1)
    assert type(collectives._groups[number].backend).__name__ == f"ProcessGroup{backend}"
    return number


@torch.inference_mode()
def test_a_replay_runs_every_collective_on_new_inputs(device, backend):
    platform = select_platform(EngineConfig(model="", device=device))
    group = lone_group(platform, backend)
    x, result = torch.zeros(2, 1, 3, 8, device=platform.device)

    def work():
        handed = collectives._handed(group, collectives._summed(group, x[0] + 1))
        result.copy_(collectives._stacked(group, 1, handed))

    work()
    replay = platform.record(work) if platform.records_graphs else platform.run_and_record(work)
    for value in (2, 5):
        x.fill_(value)
        replay()
        assert (result == value + 1).all()


def test_an_engine_records_its_sums(device, backend, tmp_path, monkeypatch):
    calls = []

    def join(platform):
        def all_reduce(x):
            calls.append(len(x))
            return collectives._summed(group, x)

        group = lone_group(platform, backend)
        platform.mesh = Mesh(Shard(all_reduce=all_reduce))

    monkeypatch.setattr(core, "load_runner", partial(loading.load_runner, join=join))
    engine = start_engine(write_checkpoint(tmp_path), device=device, dtype="float32")
    run(engine, random_prompts(5), 3)
    assert calls
    calls.clear()
    (answer,) = run(engine, random_prompts(9, seed=1), 12, logprobs=3)
    assert_matches(answer, Reference(tmp_path))
    assert len(calls) <= 4  # the prompt's at most: no decoding step ran the layers' Python
