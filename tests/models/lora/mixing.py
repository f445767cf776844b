"""Runs requests with different adapters together, on an engine in this process."""

import itertools

from headrace.models.lora.files import read_saved
from headrace.protocol.lora import Adapter
from headrace.protocol.request import Request
from tests.matching import Answer

_ids = itertools.count(10**6)


def adapter_in(folder):
    return Adapter(read_saved(folder).key, str(folder))


def run_mixed(engine, work, max_tokens=4, **fields):
    """`work` is pairs of a prompt and an adapter or None. Answers also say why they failed."""
    answers = {}
    for prompt, adapter in work:
        answers[number := next(_ids)] = Answer(prompt)
        engine.add(Request(number, prompt, max_tokens, adapter=adapter, **{"logprobs": 3} | fields))
    while not engine.idle:
        for update in engine.step():
            answer = answers[update.id]
            answer.tokens += update.tokens
            answer.scores += update.scores or []
            answer.prompt_scores += update.prompt_scores or []
            answer.cached_tokens += update.cached_tokens
            answer.finish = update.error or update.finish
    return list(answers.values())
