"""Two real replicas behind `AsyncLLM`."""

import asyncio
import os
import re
import signal

import psutil

from headrace import AsyncLLM, SamplingParams, StructuredOutputsParams
from headrace.engine.fleet.tickets import BLAME_TO_SUSPECT
from tests.checkpoints import SMALL_ENGINE, random_prompts, write_checkpoint, write_tokenizer
from tests.matching import TOLERANCE, Reference

LENGTH, FORM = 150, r"(ab|[c-k]{2}) {1,2}" * 50
COMMON = {"max_tokens": LENGTH, "logprobs": 0}
KINDS = [
    SamplingParams(temperature=0, ignore_eos=True, prompt_logprobs=0, **COMMON),
    SamplingParams(seed=1, frequency_penalty=1, presence_penalty=0.5, min_tokens=LENGTH, **COMMON),
    SamplingParams(seed=2, structured_outputs=StructuredOutputsParams(regex=FORM), **COMMON),
]


async def ask(llm, prompt, params, tokens_then=None, act=None):
    async for output in llm.generate(prompt, params):
        if act and len(output.outputs[0].token_ids) >= tokens_then:
            act = act()
    return output


def test_an_answer_is_the_same_after_a_trial(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.engine.fleet.tickets.BLAME_IF_RUNNING", BLAME_TO_SUSPECT)
    folder = write_tokenizer(write_checkpoint(tmp_path))
    cases = list(zip(random_prompts(5, 70, 20), KINDS, strict=True))

    async def main():
        settings = SMALL_ENGINE | {"dtype": "float32", "device": "cpu", "max_engine_restarts": 1}
        async with AsyncLLM(folder, **settings) as llm:
            (replica,) = llm._streams.dispatcher.engine.replicas
            calm = await asyncio.gather(*(ask(llm, *case) for case in cases))
            troubled = [ask(llm, *case) for case in cases[:-1]]
            troubled += [
                ask(llm, *cases[-1], 3, lambda: os.kill(replica.engine.pid, signal.SIGKILL))
            ]
            tried = await asyncio.gather(*troubled)
            assert replica.restarts == 1
            return calm, tried

    for before, after in zip(*asyncio.run(main()), strict=True):
        (expected,), (answer,) = before.outputs, after.outputs
        assert (answer.token_ids, answer.text) == (expected.token_ids, expected.text)
        assert answer.finish_reason == expected.finish_reason


def test_answers_match_one_process_and_survive_the_death_of_a_replica(tmp_path):
    model_folder = write_tokenizer(write_checkpoint(tmp_path))
    prompts, reference = random_prompts(5, 70, 20, 9, 33, 12), Reference(model_folder)

    async def main():
        settings = SMALL_ENGINE | {"dtype": "float32", "device": "cpu", "data_parallel_size": 2}
        async with AsyncLLM(model_folder, **settings) as llm:
            fleet = llm._streams.dispatcher.engine
            cases = list(zip(prompts, KINDS * 2, strict=True))
            calm = await asyncio.gather(*(ask(llm, *case) for case in cases))
            assert all(replica.load.prefix_queries for replica in fleet.replicas)

            def kill():
                """The replica of the request with a grammar, in the middle of its answer."""
                (ticket,) = (t for t in fleet._tickets.values() if t.request.prompt == prompts[-1])
                os.kill(fleet.replicas[ticket.replica].engine.pid, signal.SIGKILL)

            troubled = [ask(llm, *case) for case in cases[:-1]] + [ask(llm, *cases[-1], 3, kill)]
            resumed = await asyncio.gather(*troubled)
            assert fleet.resumed and fleet.replicas[0].lost != fleet.replicas[1].lost
            return calm, resumed, [replica.engine.pid for replica in fleet.replicas]

    calm, resumed, pids = asyncio.run(main())
    assert not any(map(psutil.pid_exists, pids))
    for prompt, before, after in zip(prompts, calm, resumed, strict=True):
        (expected,), (answer,) = before.outputs, after.outputs
        assert (answer.token_ids, answer.text) == (expected.token_ids, expected.text)
        assert len(after.prompt_logprobs or ()) == len(before.prompt_logprobs or ())
        logits = reference.logits([*prompt, *answer.token_ids[:-1]])[len(prompt) - 1 :]
        for token, found, row in zip(answer.token_ids, answer.logprobs, logits, strict=True):
            assert abs(found[token].logprob - row.log_softmax(-1)[token]) <= TOLERANCE
    assert re.match(r"((ab|[c-k]{2}) {1,2}){10}", resumed[-1].outputs[0].text)
