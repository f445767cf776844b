"""Tiny targets and heads. Each tensor is seeded by its name, so that any program can remake it."""

import json
from pathlib import Path
from zlib import crc32

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import random_prompts

RECORD = Path(__file__).with_name("authors.json")
VOCAB, DRAFT_VOCAB, DRAFTS, ANSWER = 320, 96, 3, 12
PROMPTS = random_prompts(21, 2, 14)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
TARGETS = {
    "llama": {"num_hidden_layers": 8},
    "deepseek_v3": EXPERTS | {
        "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16, "v_head_dim": 16, "n_routed_experts": 4, "n_group": 2,
        "topk_group": 1, "first_k_dense_replace": 1,
    },
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | QWEN_EXPERTS,
    "qwen3_next": HYBRID | QWEN_EXPERTS,
}  # fmt: skip


def seeded(name: str, shape) -> torch.Tensor:
    generator = torch.Generator().manual_seed(crc32(name.encode()))
    if name in ("d2t", "t2d"):
        ids = torch.arange(DRAFT_VOCAB) * 3 + torch.arange(DRAFT_VOCAB) % 2
        return torch.isin(torch.arange(VOCAB), ids) if name == "t2d" else ids - ids.argsort()
    noise = torch.randn(*shape, generator=generator)
    if len(shape) == 1:
        return noise / 4 + ("norm" in name)
    return noise * (0.5 if "embed_tokens" in name else shape[-1] ** -0.5)


def make_target(family: str):
    config = transformers.AutoConfig.for_model(family, **SHAPE | TARGETS[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict({name: seeded(name, x.shape) for name, x in model.state_dict().items()})
    return model


def write_head(folder: Path, case: dict) -> Path:
    """An MTP head has no config, and joins the weights of the target in `folder`."""
    tensors = {name: seeded(name, shape) for name, shape in case["tensors"].items()}
    if case["config"]:
        (folder / "config.json").write_text(json.dumps(case["config"]))
    else:
        tensors |= {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
