import pytest
import torch

from headrace.config.engine import EngineConfig
from headrace.engine.fleet.placement import settings_of
from headrace.errors import StartupError


@pytest.fixture
def place(monkeypatch):
    """The devices and the share of their memory of each replica, on a machine with 4 GPUs."""
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)

    def place(replicas, **settings):
        settings |= {"device": "gpu", "gpu_memory_utilization": 1.0}
        config = EngineConfig(model="m", data_parallel_size=replicas, **settings)
        each = [settings_of(replica, config) for replica in range(replicas)]
        return [(own.device_ids, own.gpu_memory_utilization) for own in each]

    return place


def test_replicas_take_devices_in_order_and_divide_one_that_they_share(place):
    assert place(2, tensor_parallel_size=2) == [((0, 1), 1), ((2, 3), 1)]
    assert place(3, device_ids=(3, 1, 3)) == [((3,), 0.5), ((1,), 1), ((3,), 0.5)]
    assert place(5, distributed_executor_backend="ray") == [((), 1)] * 5


def test_replicas_that_produce_pages_listen_on_ports_of_their_own():
    transfer = {"kv_role": "kv_producer", "kv_port": 7000}
    config = EngineConfig(
        model="m", data_parallel_size=2, device="cpu", kv_transfer_config=transfer
    )
    assert [settings_of(i, config).kv_transfer_config["kv_port"] for i in (0, 1)] == [7000, 7001]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"pipeline_parallel_size": 2}, "needs 6 devices.*has 4.*at most 2"),
        ({"device_ids": (0, 1)}, "needs 3 devices.*names 2"),
        ({"device_ids": (0, 1, 4)}, "names device 4"),
    ],
)
def test_too_few_devices_are_refused(place, settings, says):
    with pytest.raises(StartupError, match=says):
        place(3, **settings)
