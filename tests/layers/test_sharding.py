"""Layers built for (rank, size), with threads for ranks, against transformers' whole model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace.errors import StartupError
from headrace.layers.attention import allocate_cache
from headrace.layers.build import Build, Shard
from headrace.layers.embedding import VocabularyPart
from headrace.models.checkpoint import Checkpoint
from headrace.models.decoder import Decoder
from headrace.models.families import read_spec
from headrace.models.files import read_model_config
from headrace.ops.batch import Batch, BatchShape
from headrace.ops.contracts import Ops
from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import TOLERANCE, Reference

CPU = torch.device("cpu")
(PROMPT,) = random_prompts(12)


def build_model(folder, shard):
    weights = Checkpoint([folder / "model.safetensors"], torch.float32, CPU, progress=False)
    spec = read_spec(read_model_config(folder, {}), {})
    return Decoder(Build(Ops(), weights, CPU, shard), spec, len(PROMPT))


def logits_of(model):
    """The prompt as one row, in one page."""
    size, positions = len(PROMPT), torch.arange(len(PROMPT))
    batch = Batch(
        shape=BatchShape(size, 1, 1),
        token_ids=torch.tensor(PROMPT),
        positions=positions,
        cache_indices=positions,
        slots=torch.tensor([0]),
        query_starts=torch.tensor([0, size]),
        context_lens=torch.tensor([size]),
        last_tokens=torch.tensor([size - 1]),
        page_table=torch.tensor([[0]]),
        page_size=size,
    )
    allocate_cache(model.attention_layers(), 1, size, torch.float32, CPU)
    for layer in model.attention_layers():
        batch.plans[layer.spec] = Ops.plan_attention(batch, layer.spec)
    return model.head(model(batch, None))


def shards(size, whole_experts=False):
    barrier, partials = threading.Barrier(size, timeout=60), [None] * size

    def shard(rank):
        def all_gather(x):
            partials[rank] = x
            barrier.wait()
            stacked = torch.stack(partials)
            barrier.wait()
            return stacked

        return Shard(rank, size, lambda x: all_gather(x).sum(0), all_gather, whole_experts)

    return [shard(rank) for rank in range(size)]


@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize("fields", [{"family": "llama", "mlp_bias": True}, {"family": "qwen3"}])
def test_the_sum_over_ranks_is_the_whole(tmp_path, size, fields):
    write_checkpoint(tmp_path, num_attention_heads=8, head_dim=16, attention_bias=True, **fields)
    models = [build_model(tmp_path, shard) for shard in shards(size)]
    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(logits_of, models))
    expected = Reference(tmp_path).logits(PROMPT)
    for model, logits in zip(models, results, strict=True):
        torch.testing.assert_close(logits, expected, rtol=0, atol=TOLERANCE)
        spec = model.blocks[0].attention.attend.spec
        assert (spec.heads, spec.cache.kv_heads) == (8 // size, max(1, 2 // size))


@pytest.mark.parametrize(("vocabulary", "size"), [(64, 2), (50, 3), (9, 8), (5, 2), (321, 4)])
def test_any_vocabulary_can_be_split(vocabulary, size):
    table, ids = torch.randn(vocabulary, 4), torch.arange(vocabulary)

    def look_up_and_join(shard):
        part = VocabularyPart(shard, vocabulary)
        held = table[part.rows]
        assert len(held) < vocabulary / size + 8
        return part.look_up(held.__getitem__, ids), part.join(held.T)

    with ThreadPoolExecutor(size) as threads:
        for rows, logits in threads.map(look_up_and_join, shards(size)):
            assert rows.equal(table) and logits.equal(table.T)


def test_fewer_heads_than_ranks_are_replicated():
    assert [Shard(rank, 4).part(2, 10).start for rank in range(4)] == [0, 0, 10, 10]


@pytest.mark.parametrize(("units", "size"), [(9, 2), (3, 4)])
def test_an_uneven_split_is_refused(units, size):
    with pytest.raises(StartupError, match=f"among {size} ranks"):
        Shard(0, size).part(units)
