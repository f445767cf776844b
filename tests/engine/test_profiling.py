"""The profile switch."""

import json

import pytest

from headrace import StartupError
from headrace.engine.profiling import Profile
from headrace.protocol.request import Request
from tests.checkpoints import write_checkpoint
from tests.matching import start_engine


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return start_engine(write_checkpoint(tmp_path_factory.mktemp("model")), async_scheduling=False)


@pytest.mark.parametrize(
    ("entries", "steps"),
    [
        ({"delay_iterations": 2, "max_iterations": 3}, [2, 3, 4]),
        ({"delay_iterations": 4, "max_iterations": 0, "profiler": "torch"}, [4, 5]),
    ],
)
def test_one_trace_holds_the_chosen_steps(engine, tmp_path, entries, steps):
    profile = Profile({"torch_profiler_dir": str(tmp_path / "new")} | entries)
    for request_id in range(2):
        assert profile.step(engine) == []  # an idle turn is not a step
        engine.add(Request(request_id, [5, 6, 7], 6))
        tokens = []
        while not engine.idle:
            tokens += [token for update in profile.step(engine) for token in update.tokens]
        assert len(tokens) == 6
        (trace,) = (tmp_path / "new").iterdir()
    names = {event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {f"step {n}" for n in steps}
    assert any(name.startswith("aten::") for name in names)


def test_turns_in_which_a_request_only_waits_are_not_counted(engine, tmp_path, monkeypatch):
    profile = Profile({"torch_profiler_dir": str(tmp_path), "max_iterations": 2})
    engine.add(Request(9, [5, 6, 7], 6))
    with monkeypatch.context() as waiting:
        waiting.setattr(engine.scheduler, "plan", lambda: None)
        assert not any(profile.step(engine) for _ in range(3))
    assert not any(tmp_path.iterdir())
    while not engine.idle:
        profile.step(engine)
    (trace,) = tmp_path.iterdir()
    assert "aten::" in trace.read_text()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"max_iterations": 3}, "missing required field `torch_profiler_dir`"),
        ({"torch_profiler_dir": ".", "max_iteration": 3}, "Did you mean max_iterations"),
        ({"torch_profiler_dir": ".", "profiler": "cuda"}, "profiler_config's profiler is not"),
        ({"torch_profiler_dir": __file__}, "torch_profiler_dir cannot be written to"),
    ],
)
def test_bad_entries_are_refused_by_name(entries, message):
    with pytest.raises(StartupError, match=message):
        Profile(entries)
