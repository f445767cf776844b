"""Two ranks on one GPU, over gloo, against one rank and against transformers."""

import pytest

from headrace.config.engine import EngineConfig
from headrace.engine.ranks import executor
from headrace.engine.ranks.crew import Crew, start_locally
from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import Reference, assert_matches, run, start_engine
from tests.models.test_mixtures import FAMILIES

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts(1, 100, 7, 32, 17, 3)
TENSORS, STAGES = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.fixture(scope="module")
def crew():
    crew = start_locally(EngineConfig(model="", device_ids=(0, 0), **TENSORS))
    yield crew
    crew.close()


@pytest.mark.parametrize(
    ("family", "split"),
    [
        pytest.param("llama", TENSORS, id="tensors"),
        pytest.param("llama", STAGES, id="stages"),
        pytest.param("qwen3_moe", TENSORS | {"enable_expert_parallel": True}, id="experts"),
        pytest.param("llama", TENSORS | {"model_impl": "transformers"}, id="rewired"),
    ],
)
def test_two_ranks_match_one(crew, tmp_path, monkeypatch, family, split):
    monkeypatch.setattr(executor, "start_locally", lambda _: Crew(crew.workers))
    reference = Reference(write_checkpoint(tmp_path, family, **FAMILIES.get(family, {})))
    two, one = (
        run(start_engine(tmp_path, dtype="float32", **settings), PROMPTS, 8, logprobs=3)
        for settings in (split, {"enforce_eager": True})
    )
    assert [answer.tokens for answer in two] == [answer.tokens for answer in one]
    for answer in two:
        assert_matches(answer, reference)
