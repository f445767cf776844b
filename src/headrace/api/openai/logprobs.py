"""Logprobs in each of the shapes that the wire has for them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from headrace.frontend.outputs import Logprob, Logprobs

# JSON has no infinity. OpenAI writes this for a token that is as good as impossible.
LOWEST = -9999.0


def chat_logprobs(
    positions: Sequence[Logprobs], alternatives: int, bytes_of: Callable[[int], bytes]
) -> dict[str, Any]:
    """`bytes` is there for tokens that hold part of a character, and so have no text."""
    content = []
    for position in positions:
        entries = [_chat_entry(token, score, bytes_of(token)) for token, score in position.items()]
        likeliest = sorted(entries, key=lambda entry: -entry["logprob"])[:alternatives]
        content.append(entries[0] | {"top_logprobs": likeliest})
    return {"content": content}


def _chat_entry(token: int, score: Logprob, encoded: bytes) -> dict[str, Any]:
    text = token_text(token, score.decoded_token)
    return {"token": text, "logprob": max(score.logprob, LOWEST), "bytes": list(encoded)}


def completion_logprobs(
    positions: Iterable[Logprobs], offset: int, unscored: str | None = None
) -> dict[str, Any]:
    """`unscored` is an echoed prompt's first token, which nothing predicts."""
    tokens: list[str] = []
    chosen: list[float | None] = []

    def alternatives() -> Iterator[dict[str, float] | None]:
        if unscored is not None:
            tokens.append(unscored)
            chosen.append(None)
            yield None
        for position in positions:
            by_text: dict[str, float] = {}
            for token, score in position.items():
                # Where tokens share a text, the one that stands here must keep its own logprob.
                text = token_text(token, score.decoded_token)
                by_text.setdefault(text, max(score.logprob, LOWEST))
            tokens.append(next(iter(by_text)))
            chosen.append(by_text[tokens[-1]])
            yield by_text

    top = _encoded(alternatives())
    return {
        "tokens": tokens,
        "token_logprobs": chosen,
        "top_logprobs": top,
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }


def prompt_logprobs(positions: Iterable[Logprobs | None]) -> Raw:
    return _encoded(
        position
        and {
            token: score if score.logprob >= LOWEST else replace(score, logprob=LOWEST)
            for token, score in position.items()
        }
        for position in positions
    )


def _encoded(items: Iterable[object]) -> Raw:
    """A JSON array, written an item at a time so that they are never all in memory."""
    text, separator = bytearray(b"["), b""
    for item in items:
        text += separator + encode(item)
        separator = b","
    text += b"]"
    return Raw(text)


def token_text(token: int, decoded: str | None) -> str:
    return f"token_id:{token}" if decoded is None else decoded
