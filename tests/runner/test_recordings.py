"""Which steps a platform that replays is asked to record."""

from types import SimpleNamespace

import pytest

from headrace.ops.batch import BatchShape
from headrace.runner.recordings import Recordings


@pytest.mark.parametrize(
    ("shape", "recorded"),
    [
        (BatchShape(200, 200, 0), True),
        (BatchShape(9, 2, 1), False),
        (BatchShape(25, 1, 1, 25), True),
        (BatchShape(13, 4, 4, 8), True),
        (BatchShape(13, 5, 5, 8), False),
    ],
    ids=["decoding", "a prompt", "one draft", "a few drafts", "many drafts"],
)
def test_only_shapes_that_recur_are_recorded(shape, recorded):
    platform = SimpleNamespace(records_steps=True, run_and_record=lambda work: work() or work)
    recordings, ran = Recordings(platform, True), []
    assert [recordings.run(ran.append, shape) for _ in range(2)] == [recorded] * 2
    assert ran == [shape] * 2 * recorded and len(recordings.replays) == recorded
