"""The engine's loop, on an inbox that follows a script."""

from queue import Empty
from types import SimpleNamespace

import pytest

from headrace.engine.loop import run
from headrace.errors import EngineError
from headrace.platforms.base import Platform
from headrace.protocol.messages import Abort, Failed
from headrace.protocol.request import Request
from tests.checkpoints import write_checkpoint
from tests.matching import start_engine

SILENCE, WAKE = None, Abort([])  # a peer's call wakes the engine, and gives the front end no update


def play(engine, *script):
    """Each command comes once the engine is idle. Returns the tokens that it reported."""
    commands, sent = iter([*script, Failed("The end")]), []

    def get(timeout):
        if (command := next(commands)) is SILENCE:
            raise Empty
        return command

    channel = SimpleNamespace(writable=True, send=sent.append)
    with pytest.raises(EngineError, match="The end"):
        run(engine, engine.step, channel, SimpleNamespace(get=get, empty=lambda: True))
    return [token for progress in sent for update in progress.updates for token in update.tokens]


def test_memory_is_settled_at_the_start_and_once_after_each_spell_of_work(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(Platform, "settle_memory", lambda platform: calls.append(platform))
    engine = start_engine(write_checkpoint(tmp_path))
    assert len(calls) == 1
    play(engine, SILENCE, WAKE, WAKE, SILENCE, SILENCE, WAKE, SILENCE)
    assert len(calls) == 3


def test_a_failure_to_settle_memory_is_logged_and_the_engine_goes_on(tmp_path, monkeypatch, caplog):
    def fail(platform):
        raise RuntimeError("no block that large")

    monkeypatch.setattr(Platform, "settle_memory", fail)
    engine = start_engine(write_checkpoint(tmp_path))
    play(engine, WAKE, SILENCE)
    assert [str(r.exc_info[1]) for r in caplog.records if r.exc_info] == ["no block that large"] * 2
    engine.add(Request(0, [5, 6, 7], 6))
    assert len(play(engine)) == 6
