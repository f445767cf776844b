"""Adapters under recorded graphs, held to weights that were merged beforehand. It needs no peft."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import Reference, assert_matches, start_engine
from tests.models.lora.mixing import adapter_in, run_mixed

MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}


def write_adapter(base, folder, rank):
    """The folder holds the model with the adapter merged in, and the adapter in "lora"."""
    shutil.copytree(base, folder)
    weights, factors = load_file(base / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(rank)
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            a, b = (torch.randn(rank, n, generator=generator) / 12 for n in weight.shape[::-1])
            weights[name], module = weight + 8 / rank * b.T @ a, name.removesuffix("weight")
            factors |= {f"{module}lora_A.weight": a, f"{module}lora_B.weight": b.T.contiguous()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "lora").mkdir()
    save_file(factors, folder / "lora/adapter_model.safetensors")
    (folder / "lora/adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 8}))
    return folder


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{}, {"family": "qwen3_moe", **MIXTURE}], ids=["dense", "moe"])
def test_three_adapters_take_turns_in_two_places(tmp_path, fields):
    base = write_checkpoint(tmp_path / "base", **fields)
    folders = [write_adapter(base, tmp_path / str(rank), rank) for rank in (16, 5, 8)]
    engine = start_engine(base, enable_lora=True, max_loras=2, dtype="float32")
    adapters = [None, *(adapter_in(folder / "lora") for folder in folders)]
    work = zip(random_prompts(70, 3, 41, 18), adapters, strict=True)
    for answer, folder in zip(run_mixed(engine, work, 8), [base, *folders], strict=True):
        assert_matches(answer, Reference(folder))
