"""The parts alone, where no model's cost can hide theirs.

Each takes a scale, 1 or 10, does its work, and returns the count of tokens that it is charged to.
"""

import random
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from headrace.config.speculation import Speculation
from headrace.engine.fleet.routing import PrefixRouter
from headrace.frontend.chat.formats import TOOL_FORMATS, ThoughtFormat
from headrace.frontend.chat.parser import Parser
from headrace.frontend.detokenizer import StopScanner
from headrace.frontend.outputs import CompletionOutput, fold
from headrace.protocol.cache import Capacity
from headrace.protocol.lora import Adapter
from headrace.protocol.request import Request
from headrace.protocol.step import StepResult
from headrace.scheduling.places import Places
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.sequence import Sequence
from headrace.scheduling.speculation.lookup import Lookup

PROMPT, CLIENTS, ANSWER, PAGE, STEP = 1024, 32, 128, 16, 1024
WORDS = ["The", " mill", " wheel", " turns", ",", ' "so"', " it", " seems", ".\n"]


@cache
def _prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(50_000), k=length)


def _schedule(requests: Iterable[Request], slots: int, tokens: int = 1 << 19) -> int:
    """Returns the count of generated tokens. The device answers at once."""
    scheduler = Scheduler(Capacity(tokens // PAGE, PAGE, tokens, slots, STEP))
    read: Future[Any] = Future()
    read.set_result(None)
    lengths, generated = {}, 0
    for request in requests:
        if request.adapter and not scheduler.places:
            scheduler.places = Places(2, lambda load: read)
        scheduler.add(request)
    while not scheduler.idle:
        if plan := scheduler.plan():
            lengths |= {a.slot: len(a.request.prompt) + len(a.generated) for a in plan.admissions}
            rows = zip(plan.slots, plan.starts, plan.counts, strict=True)
            sampled = [[1] * (start + count >= lengths[slot]) for slot, start, count in rows]
            generated += sum(len(each.tokens) for each in scheduler.confirm(StepResult(sampled)))
    return generated


def read_prompts(scale: int, shared: bool) -> int:
    length = PROMPT * scale
    _schedule((Request(i, _prompt(i * (not shared), length), 1) for i in range(CLIENTS)), CLIENTS)
    return CLIENTS * length


def wait_for_pages(scale: int) -> int:
    """The first in the queue has most of its prompt cached, and no room for the rest."""
    shared, answer = _prompt(0, PROMPT * scale), 16 * ANSWER
    first = Request(0, shared + _prompt(1, 2 * PAGE), answer)
    second = Request(1, shared + _prompt(2, answer + PAGE), 1)
    return _schedule([first, second], 2, len(first.prompt) + answer)


def serve_clients(scale: int, queued: bool, adapters: int = 0) -> int:
    tuned = [Adapter(bytes([number]), "") for number in range(adapters)] or [None]
    requests = (
        Request(i, _prompt(i, 64), 16 + i % 32, adapter=tuned[i % len(tuned)])
        for i in range(CLIENTS * scale * (4 if queued else 1))
    )
    return _schedule(requests, CLIENTS * (1 if queued else scale))


def draft(scale: int) -> int:
    """An answer that copies nothing, so that every token starts a search."""
    lookup = Lookup(Speculation(method="suffix", suffix_decoding_max_cached_requests=0))
    sequence = Sequence(Request(0, _prompt(0, PROMPT * scale), ANSWER), 0)
    for token in array("i", _prompt(1, 4 * ANSWER)):
        sequence.tokens.append(token)
        lookup.offer(sequence, 0, 8)
    return 4 * ANSWER


def route(scale: int) -> int:
    router, length = PrefixRouter(True), PROMPT * scale
    for replica in range(4):
        router.reset(replica, Capacity(1024, PAGE, length, CLIENTS, STEP))
    for i in range(CLIENTS):
        router.choose(Request(i, _prompt(i % 8, length), 1), dict.fromkeys(range(4), 0))
    return CLIENTS * length


def gather_text(scale: int) -> int:
    """Stop strings, and the folding of deltas for a reader that is away."""
    scanner, answer = StopScanner(["seems not", "\n\n"], False), CompletionOutput(0)
    for index in range(PROMPT * scale):
        fold(answer, CompletionOutput(0, scanner.push(WORDS[index % len(WORDS)])[0], [index]))
    return PROMPT * scale


def parse(scale: int, text_of: Callable[[str], str], family: str, words: list[str]) -> int:
    text = text_of("".join(words[index % len(words)] for index in range(PROMPT * scale)))
    schemas = {"f": {"properties": {"a": {"type": "string"}}}}
    parser = Parser(TOOL_FORMATS[family], ThoughtFormat("<think>", "</think>"), schemas)
    for start in range(0, len(text), 4):
        parser.push(text[start : start + 4])
    parser.push("", last=True)
    return len(text) // 4


def _call(family: str, text: str) -> str:
    return TOOL_FORMATS[family].write([("f", {"a": text})])


_plain = partial(parse, family=next(iter(TOOL_FORMATS)), text_of="<think>{0}</think>a{0}b".format)
PARTS: dict[str, Callable[[int], int]] = {
    "scheduler: prompt length": partial(read_prompts, shared=False),
    "scheduler: shared prompt's length": partial(read_prompts, shared=True),
    "scheduler: length of one that waits": wait_for_pages,
    "scheduler: clients, running": partial(serve_clients, queued=False),
    "scheduler: clients, queued": partial(serve_clients, queued=True),
    "scheduler: clients, queued for adapters": partial(serve_clients, queued=True, adapters=8),
    "suffix drafter: prompt length": draft,
    "router: prompt length": route,
    "stop strings and folding: answer length": gather_text,
    "parser: length of reasoning and text": partial(_plain, words=WORDS),
    "parser: length of whitespace": partial(_plain, words=["\n   "]),
} | {
    f"parser: length of a {name} call": partial(
        parse, text_of=partial(_call, name), family=name, words=WORDS
    )
    for name in TOOL_FORMATS
}
