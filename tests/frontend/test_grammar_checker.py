import signal
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from headrace import RequestError, StructuredOutputsParams
from headrace.errors import EngineError
from headrace.frontend import grammar
from tests.serving.fixtures import PATIENCE, wait_for


@pytest.mark.parametrize(("retry_seconds", "trials"), [(grammar.RETRY_SECONDS, 1), (0, 8)])
def test_a_trial_that_dies_is_not_repeated_for_a_while(monkeypatch, retry_seconds, trials):
    checker = grammar.GrammarChecker(grammar.Alphabet([], 300), "guidance")
    channel = Mock(**{"receive.side_effect": EOFError})
    monkeypatch.setattr(checker, "_take_process", lambda: (None, channel))
    monkeypatch.setattr(grammar, "RETRY_SECONDS", retry_seconds)

    def check(_):
        with pytest.raises(RequestError, match="takes over 20 s"):
            checker.check(StructuredOutputsParams(regex="slow"), "")

    check(0)
    with ThreadPoolExecutor(7) as threads:
        list(threads.map(check, range(7)))
    assert channel.send.call_count == trials


def test_closing_ends_a_trial_that_is_under_way_and_starts_no_other():
    checker = grammar.GrammarChecker(grammar.Alphabet([], 300), "guidance")
    child, channel = checker._take_process()
    child.process.send_signal(signal.SIGSTOP)
    checker._idle.append((child, channel))
    with ThreadPoolExecutor(1) as thread:
        try:
            checks = [
                thread.submit(checker.check, StructuredOutputsParams(regex=text), "")
                for text in ("under way", "waiting")
            ]
            wait_for(lambda: checker._busy)
            checker.close()
            for check in checks:
                with pytest.raises(EngineError, match="closed"):
                    check.result(PATIENCE)
        finally:
            child.close()
