import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from headrace.engine.child import Child
from tests.frontend.test_lifetime import wait_until_gone
from tests.serving.fixtures import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's F_SETSIG")

# It never looks at its channel, and has started a program of its own.
DEAF = "import subprocess; subprocess.run(['sleep', '600'])"
PARENTS = {
    "channel": "from headrace.engine.child import Child; child = Child('deaf'); input()",
    "command": "from headrace.engine.child import run_module; run_module('deaf')",
}


@pytest.fixture(autouse=True)
def deaf(tmp_path, monkeypatch):
    (tmp_path / "deaf.py").write_text(DEAF)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("kind", PARENTS)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_a_frozen_child_and_its_own_go_with_their_parent(kind, ending):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-c", PARENTS[kind]],
        stdin=subprocess.PIPE,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        (child,) = wait_for(psutil.Process(parent.pid).children)
        (grandchild,) = wait_for(child.children)
        child.send_signal(signal.SIGSTOP)
        parent.send_signal(ending)
    assert wait_until_gone(child) and wait_until_gone(grandchild)


def test_a_child_outlives_the_thread_that_started_it_and_closing_ends_its_group():
    made = []
    thread = threading.Thread(target=lambda: made.append(Child("deaf")))
    thread.start()
    thread.join()
    (child,) = made
    (grandchild,) = wait_for(psutil.Process(child.process.pid).children)
    assert child.alive
    child.close()
    assert wait_until_gone(grandchild)
