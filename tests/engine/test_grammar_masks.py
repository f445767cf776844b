"""Whatever makes a mask, it is the one that llguidance alone would have made."""

import json
import random

import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from headrace.engine.grammar.matchers import Matchers
from headrace.engine.grammar.strings import SplitVocabulary
from headrace.frontend.grammar import Form
from headrace.frontend.grammar_trial import translate
from headrace.protocol.grammar import mask_bytes
from headrace.protocol.messages import Vocabulary
from headrace.protocol.request import Constraint

END, SIZE, ROWS = 0, 1000, 6
PARTS = [*'aab ~ö大🙂"\\\n\x7f,:]}', "abab", '","', '\\"', "\\n", "\\u00", '":"']


def text(most, least=0):
    return {"type": "string", "minLength": least, "maxLength": most}


def array(items):
    return {"type": "array", "items": items, "minItems": 50}


GAUGED = {
    "short": array(text(3)),
    "long": array(text(34, 28)),
    "in turn": array({"type": "array", "prefixItems": [text(1), text(12), {"type": "string"}]}),
    "either": array({"anyOf": [text(2), text(7, 5), {"type": "null"}]}),
    "literals": array(
        {"anyOf": [text(4), {"enum": ["abababab", 'a"abababa', "\nababab", "ö大ababa", "a~~~~~"]}]}
    ),
    "keys": array(
        {"type": "object", "properties": {"abab": text(5)}, "additionalProperties": text(9)}
    ),
}
PICKY = {
    "pattern": array(text(8) | {"pattern": "^[^b]*$"}),
    "format": array({"anyOf": [text(2), {"type": "string", "format": "email"}]}),
    "separator": array(text(3)) | {"x-guidance": {"item_separator": '"[a~]{4}'}},
    "no probe": array({"anyOf": [text(3), {"const": "~`^|@"}]}),
}


@pytest.fixture(scope="module")
def vocabulary():
    """Tokens that cross quotes, escapes and characters, and ids with no token at all."""
    source, backend = random.Random(0), tokenizers.ByteLevelBPETokenizer()
    backend._tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    lines = ["".join(source.choices(PARTS, k=6)) for _ in range(600)] + ["ab" * 20] * 50
    backend.train_from_iterator(lines, SIZE - 20, 1, False, ["</s>", "<s>"])
    backend.add_tokens(["<think>", "a b"])
    return Vocabulary(backend.to_str().encode(), SIZE, [END])


def compare(vocabulary, schemas, monkeypatch):
    """Walks at random, a row for each schema. Returns how many masks a gauge made."""
    made, mask = [], SplitVocabulary._mask
    monkeypatch.setattr(SplitVocabulary, "_mask", lambda *each: made.append(1) or mask(*each))
    ours, source = Matchers(vocabulary), random.Random(0)
    tokenizer = LLTokenizer(vocabulary.tokenizer.decode(), SIZE, END, slices=[])
    grammars = [translate(Form("json", json.dumps(schema))) for schema in schemas]
    theirs = [LLMatcher(tokenizer, grammar) for grammar in grammars]
    for row, grammar in enumerate(grammars):
        ours.open(row, Constraint(grammar)).result()
    # Leaning to the literals' own letters, so that walks follow them for a while.
    leanings = [b"a", b"b", b"ab", b'"', b"\\", b"n", "ö".encode(), "大".encode()]
    weights = np.array([1 + 99 * (tokenizer.decode_bytes([t]) in leanings) for t in range(SIZE)])
    masks = np.zeros((len(schemas), mask_bytes(SIZE)), np.uint8)
    step = {row: [] for row in range(len(schemas))}
    for _ in range(150):
        assert not ours.fill(step, masks).errors
        for row, matcher in enumerate(theirs):
            assert masks[row].tobytes() == matcher.compute_bitmask()[: masks.shape[1]]
            allowed = np.flatnonzero(np.unpackbits(masks[row], bitorder="little"))
            step[row] = source.choices(allowed.tolist(), weights[allowed].tolist())
            assert matcher.consume_token(*step[row])
    return len(made)


@pytest.mark.parametrize("name", GAUGED)
def test_masks_near_a_length_limit(vocabulary, monkeypatch, name):
    assert compare(vocabulary, [GAUGED[name]] * ROWS, monkeypatch)


@pytest.mark.parametrize("many", [len(PICKY), len(PICKY) + 1], ids=["on threads", "in turn"])
def test_where_characters_matter_llguidance_decides(vocabulary, monkeypatch, many):
    monkeypatch.setattr("headrace.engine.grammar.guidance.MANY_GRAMMARS", many)
    assert not compare(vocabulary, PICKY.values(), monkeypatch)
