"""A spread of architectures, one for each mechanism. `make models` runs them all."""

import json
import re

import pytest
import transformers

from headrace.models.adapter.routes import VERIFIED
from tests.models.adapter.catalogue import PAGE, build, examine, table_row
from tests.models.adapter.tiny import (
    Original,
    assert_engine_matches,
    miniature,
    save,
    start_rewired,
)

SPREAD = {
    "qwen3": ("packed", "fused blocks"),
    "gpt2": ("packed",),  # transposed linears
    "roberta": ("packed",),  # positions that start after the padding index
    "bart": ("packed",),  # ignores the positions that it is given
    "cohere": ("packed",),  # scales its logits, and pairs neighbours in RoPE
    "diffllama": ("packed",),  # attends twice in one module
    "gemma2": ("packed", "window", "softcap", "fused attention"),
    "gpt_oss": ("packed", "sinks", "experts"),
    "deepseek_v3": ("packed", "value size", "experts"),
    "gemma4_text": ("packed", "shared KV"),
    "llama4_text": ("packed", "chunks"),  # and scales queries by its cache's length
    "qwen2_vl": ("packed", "text only"),
    "dbrx": ("packed", "no graphs"),
    "zamba": ("hybrid", "stepwise"),
    "bloom": ("per request",),
    "deepseek_v32": ("packed", "sparse", "no graphs"),
}
RECORD = json.loads(VERIFIED.read_text())
THETA = {"rope_theta": 1e4}
LONGROPE = THETA | {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": [1.0 + i / 8 for i in range(8)],
    "long_factor": [2.0 + i for i in range(8)],
}
VARIANTS = {
    "a window that only the mask knows": (
        "qwen2_moe",
        {
            "use_sliding_window": True,
            "sliding_window": 20,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "yarn": ("olmo2", {"rope_parameters": THETA | {"rope_type": "yarn", "factor": 4.0}}),
    "dynamic": ("glm4", {"rope_parameters": THETA | {"rope_type": "dynamic", "factor": 4.0}}),
    "longrope": ("llama", {"rope_parameters": LONGROPE}),
    "alibi": ("falcon", {"alibi": True}),
    "a clamp that only large inputs reach": ("olmo", {"clip_qkv": 2.0}),
    "scaled residuals": ("granite", {"residual_multiplier": 0.9, "logits_scaling": 2.0}),
}


@pytest.mark.parametrize("model_type", SPREAD)
def test_an_architecture_matches_by_the_path_on_record(model_type, tmp_path):
    entry = examine(tmp_path, build(tmp_path, model_type))
    path, *features = SPREAD[model_type]
    assert entry.path == path
    assert set(features) <= set(entry.features)
    if RECORD["transformers"] == transformers.__version__:
        assert RECORD["routes"][entry.name] == entry.route, "run `make models`"
        assert table_row(entry) in PAGE.read_text(), "run `make models`"


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_feature_that_default_configs_leave_off_matches(variant, tmp_path):
    model_type, fields = VARIANTS[variant]
    original = miniature(model_type, **fields)
    engine = start_rewired(save(original, tmp_path))
    assert_engine_matches(engine, Original(type(original), tmp_path))


def test_the_page_lists_every_architecture_on_record():
    page = PAGE.read_text()
    assert 200 < int(re.search(r"(\d+) architectures match", page)[1]) <= len(RECORD["routes"])
    assert [name for name in RECORD["routes"] if f"| `{name}` | " not in page] == []
