"""A model split between two Ray nodes, behind the Python API."""

import psutil
import pytest

from headrace import LLM, SamplingParams
from headrace.engine.ranks.crew import WORKER
from headrace.errors import EngineError
from tests.checkpoints import SMALL_ENGINE, random_prompts, write_checkpoint
from tests.engine.ranks.cluster import ray_cluster
from tests.matching import TOLERANCE, Reference


def workers_of(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [each for each in raylet.children(recursive=True) if WORKER in each.cmdline()]


def test_two_nodes_serve_one_model_until_one_is_lost(tmp_path):
    reference, prompts = Reference(write_checkpoint(tmp_path)), random_prompts(5, 70)
    settings = {"distributed_executor_backend": "ray", "tensor_parallel_size": 2, "device": "cpu"}
    settings |= {"skip_tokenizer_init": True, "dtype": "float32"}
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    with ray_cluster(1, 1) as cluster, LLM(str(tmp_path), **SMALL_ENGINE | settings) as llm:
        for prompt, output in zip(prompts, llm.generate(inputs, params), strict=True):
            (answer,) = output.outputs
            logits = reference.logits([*prompt, *answer.token_ids[:-1]])[len(prompt) - 1 :]
            best = logits.log_softmax(-1).max(-1)
            assert list(answer.token_ids) == best.indices.tolist()
            assert abs(answer.cumulative_logprob - best.values.sum()) <= TOLERANCE

        (first,), (second,) = map(workers_of, nodes := cluster.list_all_nodes())
        cluster.remove_node(nodes[1], allow_graceful=False)
        # With no request to wait for, the engine still notices, and ends the other rank.
        assert not psutil.wait_procs([first, second], timeout=60)[1]
        with pytest.raises(EngineError, match=r"[Rr]ank \d"):
            llm.generate(inputs, params)
