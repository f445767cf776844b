"""What cannot be split is refused before a weight is read: these folders hold none."""

import re
from dataclasses import replace

import pytest
import torch
import transformers

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.models.loader import load_model
from headrace.ops.mesh import Mesh, Shard, Stage
from headrace.platforms import devices
from headrace.plugin.assembly import assemble
from tests.checkpoints import SHAPE
from tests.matching import start_engine
from tests.models.adapter.tiny import miniature

SMOL = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 144}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 50}


def refusal(folder, family, fields, *split, **settings):
    config = transformers.AutoConfig.for_model(family, **SHAPE | fields)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return refusal_of(folder, *split, **settings)


@torch.inference_mode()
def refusal_of(folder, width=1, stages=1, whole_experts=False, **settings):
    config, platform, extensions = assemble(EngineConfig(model=str(folder), **settings))
    platform.mesh = Mesh(Shard(0, width, whole_experts=whole_experts), Stage(0, stages))
    with pytest.raises(StartupError) as caught:
        load_model(config, folder, platform, extensions)
    return str(caught.value)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize(
    ("family", "fields", "split", "words"),
    [
        ("llama", SMOL, (2,), "9 attention heads. These sizes do: 1, 3."),
        ("llama", SMOL | {"intermediate_size": 180}, (2,), "These sizes do: 1, 3, 9."),
        ("llama", {"num_attention_heads": 12, "num_key_value_heads": 4, "hidden_size": 96}, (3,),
         "4 key and value heads. These sizes do: 1, 2, 4, 12."),
        ("llama", {}, (1, 3), "the model's 2 layers. Choose from 1 to 2."),
        ("llama", {}, (2, 1, True), "enable_expert_parallel needs a model with experts"),
        ("qwen3_moe", EXPERTS, (4,), "50 columns of an expert. These sizes do: 1, 2."),
        ("qwen3_moe", EXPERTS, (4, 1, True), "3 experts. These sizes do: 1, 2."),
    ],
)  # fmt: skip
def test_sizes_that_do_not_divide(tmp_path, model_impl, family, fields, split, words):
    assert words in refusal(tmp_path, family, fields, *split, model_impl=model_impl)


@pytest.mark.parametrize(
    ("model_type", "split", "words"),
    [
        ("mamba", (2,), "none of its layers has a form that ranks can share. Leave out tensor"),
        ("bloom", (1, 2), "it runs one request at a time. Leave out pipeline"),
        ("codegen", (2,), "logits differ .* Leave out tensor"),  # its heads lie in another order
        ("zamba2", (1, 2), "logits differ .* Leave out pipeline"),  # its layers read the embedding
    ],
)
def test_a_definition_that_cannot_be_split(tmp_path, model_type, split, words):
    model = miniature(model_type)
    model.config.architectures = [name := type(model).__name__]
    model.config.save_pretrained(tmp_path)
    assert re.search(f"{name} cannot be split .*{words}", refusal_of(tmp_path, *split))


def test_a_pooling_model(tmp_path):
    message = refusal(tmp_path, "llama", {}, 1, 2, runner="pooling")
    assert "pooling model cannot be split among devices. Leave out pipeline_parallel" in message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"enable_expert_parallel": True}, "tensor_parallel_size, which is 1"),
        ({"tensor_parallel_size": 2, "compile": True}, "compile does not work with a split"),
        ({"tensor_parallel_size": 4096}, "need 4096 devices, and this machine's CPU can take"),
        ({"device_ids": (0,)}, "device_ids names GPUs"),
        ({"device_ids": (0,), "distributed_executor_backend": "ray"}, "device_ids cannot be used"),
    ],
)
def test_settings_that_do_not_go_together(tmp_path, settings, words):
    with pytest.raises(StartupError, match=words):
        start_engine(tmp_path, device="cpu", **settings)


def test_devices_are_counted_and_may_be_named(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    pair = EngineConfig(model="", device="gpu", tensor_parallel_size=2)
    assert devices.choose_devices(pair) == [0, 1]
    assert devices.choose_devices(replace(pair, device_ids=(3, 2))) == [3, 2]
    for changes, words in [
        ({"pipeline_parallel_size": 3}, "need 6 devices.*has 4. Their product may be at most 4"),
        ({"device_ids": (1, 4)}, "names device 4, and this machine has 4"),
        ({"device_ids": (1,)}, "Name one for each rank"),
    ]:
        with pytest.raises(StartupError, match=words):
            devices.choose_devices(replace(pair, **changes))
