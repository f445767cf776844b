"""What the requests of one conversation have in common, read with no tokenizer and no state."""

from hashlib import sha256
from itertools import takewhile
from typing import Any

import msgspec

OPENING_CHARACTERS, OPENING_TOKENS = 512, 128  # of a prompt that has no turns


class Body(msgspec.Struct):
    """The fields of any API that make up a prefix. A model's name may stand for an adapter."""

    model: Any = None
    cache_salt: Any = None
    system: Any = None
    instructions: Any = None
    messages: Any = None
    input: Any = None
    prompt: Any = None


def affinity_of(data: bytes) -> bytes | None:
    """A hash of all that comes before the first answer, or None if there is no prompt."""
    try:
        body = msgspec.json.decode(data, type=Body)
        if not (whole := body.messages or body.input or body.prompt):
            return None
        context = body.model, body.cache_salt, _text(body.system), body.instructions
        return sha256(msgspec.json.encode([context, _opening(whole)])).digest()
    except (ValueError, RecursionError):  # a replica will say what is wrong with it
        return None


def _opening(prompt: Any) -> Any:
    if isinstance(prompt, str):
        return prompt[:OPENING_CHARACTERS]
    if not isinstance(prompt, list):
        return None
    if not isinstance(prompt[0], dict):
        return prompt[:OPENING_TOKENS]
    asked = takewhile(lambda turn: isinstance(turn, dict) and _is_asked(turn), prompt)
    return [_text(turn.get("content")) for turn in asked]


def _is_asked(turn: dict[str, Any]) -> bool:
    return turn.get("role") in ("system", "developer", "user")


def _text(content: Any) -> Any:
    """Clients move `cache_control` from turn to turn, and make a block of a string to hold it."""
    if isinstance(content, list):
        return [block.get("text") for block in content if isinstance(block, dict)]
    return [content]
