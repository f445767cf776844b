import asyncio
from contextlib import aclosing

import pytest

from headrace import AsyncLLM, CompletionOutput, RequestError, SamplingParams
from headrace import RequestOutputKind as Kind
from headrace.frontend.outputs import fold
from tests.checkpoints import SMALL_ENGINE

# Far more than any test waits for, so a request of these is still running when it is ended.
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, n=500)


@pytest.fixture(scope="module")
def llm(model_folder):
    llm = AsyncLLM(model_folder, dtype="float32", **SMALL_ENGINE)
    yield llm
    llm.close()


async def collect(llm, kind=Kind.FINAL_ONLY, prompt="the wheel", **fields):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, output_kind=kind, **fields)
    return [output async for output in llm.generate(prompt, params)]


async def assert_engine_is_free(llm):
    """A request that comes after all others finds, once it has ended, nobody left."""
    params = SamplingParams(max_tokens=1)
    async with asyncio.timeout(60):
        async for _ in llm.generate([5], params, priority=-1):
            load = llm._streams.dispatcher.load
    assert (load.running, load.waiting, load.pages_in_use) == (0, 0, 0)


def test_the_output_kinds_tell_one_story_over_several_event_loops(llm):
    deltas, growing, (final,) = (
        asyncio.run(collect(llm, kind, n=2, logprobs=1))
        for kind in (Kind.DELTA, Kind.CUMULATIVE, Kind.FINAL_ONLY)
    )
    folded = [CompletionOutput(0), CompletionOutput(1)]
    for output in deltas:
        for delta in output.outputs:
            fold(folded[delta.index], delta)
    assert folded == growing[-1].outputs == final.outputs
    assert [len(answer.logprobs) for answer in folded] == [40, 40]
    for stream in (deltas, growing):
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
    lengths = [sum(len(answer.token_ids) for answer in output.outputs) for output in growing]
    assert lengths == sorted(set(lengths))
    for output in growing:
        for answer, whole in zip(output.outputs, folded, strict=True):
            assert whole.text.startswith(answer.text)


def test_prompt_logprobs_are_one_list_in_every_output(llm):
    first, *later = asyncio.run(collect(llm, Kind.DELTA, [5, 6, 7], prompt_logprobs=0))
    assert type(first.prompt_logprobs) is list
    assert [each and [*each] for each in first.prompt_logprobs] == [None, [6], [7]]
    assert all(output.prompt_logprobs is first.prompt_logprobs for output in later)


def test_concurrent_requests_get_their_own_answers(llm):
    async def main():
        prompts = [[token] for token in range(10, 16)]
        together = await asyncio.gather(*(collect(llm, prompt=prompt) for prompt in prompts))
        for prompt, (output,) in zip(prompts, together, strict=True):
            assert output.outputs == (await collect(llm, prompt=prompt))[0].outputs

    asyncio.run(main())


def test_abort_ends_the_stream_and_frees_the_pages(llm):
    async def main():
        async for output in llm.generate("the", ENDLESS, "name"):
            await llm.abort("name")
            last = output
        assert last.finished and last.outputs[-1].finish_reason == "abort"
        await llm.abort("name")
        await assert_engine_is_free(llm)

    asyncio.run(main())


def test_cancelling_a_reader_frees_the_pages(llm):
    async def read(started):
        async for _ in llm.generate("the", ENDLESS):
            started.set()

    async def main():
        task = asyncio.create_task(read(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        await assert_engine_is_free(llm)

    asyncio.run(main())


def test_a_stream_left_behind_by_its_loop_frees_the_pages(llm):
    stream = llm.generate("the", ENDLESS)

    async def read_one():
        return await anext(stream)

    assert not asyncio.run(read_one()).finished
    asyncio.run(assert_engine_is_free(llm))


def test_a_stop_string_frees_the_pages(llm):
    async def main():
        token = llm._streams.dispatcher.tokenizer.encode("x")[0]
        (output,) = await collect(llm, stop="xx", logit_bias={token: 100})
        assert output.outputs[0].token_ids == [token] * 2
        await assert_engine_is_free(llm)

    asyncio.run(main())


def test_a_request_id_names_one_running_request(llm):
    async def main():
        for _ in range(2):
            async with aclosing(llm.generate("the", ENDLESS, "name")) as stream:
                assert (await anext(stream)).request_id == "name"
                with pytest.raises(RequestError, match="request_id"):
                    await anext(llm.generate("the", None, "name"))
        await assert_engine_is_free(llm)

    asyncio.run(main())
