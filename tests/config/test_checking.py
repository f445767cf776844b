import math
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace import LLM, StartupError
from headrace.config.checking import build_settings
from headrace.config.engine import EngineConfig


def test_a_mistyped_setting_is_given_its_spelling():
    with pytest.raises(StartupError, match=r"max_model_length\. Did you mean max_model_len"):
        LLM("model", max_model_length=5)
    with pytest.raises(StartupError, match=r"no setting named colour\. Known: model, "):
        LLM("model", colour=4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", None),
        ("dtype", "int8"),
        ("dtype", torch.int8),
        ("max_num_seqs", 0),
        ("max_num_seqs", True),
        ("max_model_len", "4k"),
        ("block_size", 17),
        ("gpu_memory_utilization", 90),
        ("gpu_memory_utilization", math.nan),
        ("seed", 2**70),
        ("kv_cache_memory_bytes", 2**70),
        ("enforce_eager", "false"),
        ("hf_overrides", lambda config: config),
        ("hf_overrides", {"rope_theta": object()}),
        ("revision", "\ud83d"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(StartupError, match=f"^{name}=.* is not valid"):
        build_settings(EngineConfig, {"model": "name", name: value})


def test_paths_numpy_numbers_and_torch_types_are_taken():
    given = {"model": Path("folder"), "max_num_seqs": np.int64(4), "dtype": torch.bfloat16}
    expected = EngineConfig(model="folder", max_num_seqs=4, dtype="bfloat16")
    assert build_settings(EngineConfig, given) == expected


def test_none_for_an_object_means_its_default_as_in_vllm():
    empty = dict.fromkeys(["speculative_config", "kv_transfer_config", "hf_overrides"])
    assert build_settings(EngineConfig, {"model": "m"} | empty) == EngineConfig(model="m")
