import math
import random
import sys

import msgspec
import pytest

from headrace.api.openai.logprobs import completion_logprobs, prompt_logprobs
from headrace.frontend.logprobs import PromptLogprobs, logprobs_of
from headrace.protocol.request import PackedScores, Score, Update


def scored(length, alternatives):
    """A prompt, its scores, and those as they arrive from an engine."""
    source, packed = random.Random(length), PackedScores()
    prompt = source.choices(range(1000, 2000), k=length)
    scores = [
        Score(
            source.choice([-source.random(), -math.inf]),
            source.randrange(1, 2**20),
            source.sample(range(1000, 2000), alternatives),
            [-source.random() for _ in range(alternatives)],
        )
        for _ in prompt[1:]
    ]
    packed.extend(scores[:3])
    packed.extend(scores[3:])
    message = msgspec.msgpack.encode(Update(0, [], prompt_scores=packed))
    return prompt, scores, msgspec.msgpack.decode(message, type=Update).prompt_scores


@pytest.mark.parametrize(("length", "alternatives"), [(1, 5), (2, 0), (9, 1), (40, 20)])
def test_packed_scores_read_as_a_list_would(length, alternatives):
    prompt, scores, packed = scored(length, alternatives)
    assert list(packed) == scores
    expected = [None, *(logprobs_of(*pair, None) for pair in zip(prompt[1:], scores, strict=True))]
    found = PromptLogprobs(prompt, packed, None)
    assert (list(found), found[-1], found[1:7:2]) == (expected, expected[-1], expected[1:7:2])


def test_scores_that_do_not_fit_their_prompt_are_not_cut_short():
    prompt, _, packed = scored(9, 1)
    with pytest.raises(ValueError, match="8 scores came for a prompt of 10 tokens"):
        PromptLogprobs([*prompt, 5], packed, None)


@pytest.mark.parametrize(
    "write", [prompt_logprobs, lambda positions: completion_logprobs(filter(None, positions), 0)]
)
def test_a_prompts_alternatives_are_never_all_objects_at_once(write):
    prompt, _, packed = scored(2000, 20)
    blocks = []

    def watched():
        for at, position in enumerate(PromptLogprobs(prompt, packed, None)):
            if at % 500 == 499:
                blocks.append(sys.getallocatedblocks())
            yield position

    write(watched())
    assert blocks[-1] - blocks[0] < 3 * len(prompt)
