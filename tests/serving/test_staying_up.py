"""Real servers, whose engines are killed and frozen under load, and which are told to stop."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import psutil
import pytest

from tests.frontend.test_lifetime import wait_until_gone
from tests.serving.fixtures import HEADRACE, NAME, PATIENCE, serving, wait_for

ENDLESS = {"model": NAME, "prompt": [1, 2], "max_tokens": 90_000, "stream": True}
LENGTH = 600
BODY = {"prompt": [1, 2], "max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True}


def engine_of(server):
    (engine,) = psutil.Process(server.process.pid).children()
    return engine


def status(server, path):
    return server.http.get(path).status_code


def whole(server):
    return server.http.post("/v1/completions", json=BODY).json()["choices"][0]["token_ids"]


def streamed(server, after_first, length=LENGTH):
    body = BODY | {"stream": True, "max_tokens": length}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        events = (line[6:] for line in reply.iter_lines() if line.startswith("data: {"))
        first = next(events)
        after_first()
        return [
            t for event in (first, *events) for t in json.loads(event)["choices"][0]["token_ids"]
        ]


def test_no_request_is_lost_to_a_killed_or_a_frozen_engine_or_to_sigterm(tmp_path, toy_model):
    with serving(tmp_path, *toy_model) as server, ThreadPoolExecutor() as clients:
        for number, cause in [(signal.SIGKILL, "ended by a signal"), (signal.SIGSTOP, "frozen")]:
            engine, others = engine_of(server), []

            def strike(engine=engine, number=number, others=others):
                engine.send_signal(number)
                others += [clients.submit(whole, server) for _ in range(3)]
                wait_for(lambda: status(server, "/health") == status(server, "/ready") == 503)

            answers = [streamed(server, strike), *(each.result() for each in others)]
            assert [len(answer) for answer in answers] == [LENGTH] * 4
            assert status(server, "/health") == status(server, "/ready") == 200
            assert cause in server.log and not engine.is_running()
        restarts = f'headrace:replica_restarts_total{{model_name="{NAME}",replica="0"}} 2.0'
        assert restarts in server.http.get("/metrics").text

        def drain():
            engine.suspend()  # so that the request is still open
            server.process.terminate()
            wait_for(lambda: status(server, "/ready") == 503)
            refusal = server.http.post("/v1/completions", json=BODY)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert refusal.headers["x-request-id"]
            assert status(server, "/health") == 200
            engine.resume()

        engine = engine_of(server)
        assert len(streamed(server, drain, 3000)) == 3000
        assert server.process.wait(PATIENCE) == 0 and not engine.is_running()


def test_a_drain_waits_for_a_finished_answer_to_be_read(tmp_path, toy_model):
    body = {"prompt": [7] * 3000, "n": 4, "max_tokens": 1, "prompt_logprobs": 20}
    with (
        serving(tmp_path, *toy_model, "--shutdown-timeout", "600") as server,
        server.http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        assert int(reply.headers["content-length"]) > 16 << 20  # more than the sockets hold
        server.process.terminate()
        wait_for(lambda: "600 s to finish" in server.log or server.process.poll() is not None)
        assert len(json.loads(reply.read())["choices"]) == 4
        assert server.process.wait(PATIENCE) == 0


def test_with_no_restart_left_the_server_exits_with_the_engines_message(tmp_path, toy_model):
    with serving(tmp_path, *toy_model, "--max-engine-restarts", "0") as server:
        stream = server.sdk.completions.create(**ENDLESS)
        next(stream)
        engine_of(server).kill()
        with pytest.raises(openai.APIError, match="ended by a signal"):
            list(stream)
        assert server.process.wait(PATIENCE) == 1
        assert "error: The engine process was ended by a signal" in server.log


@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGINT, "600"), (signal.SIGTERM, "0.2")])
def test_sigint_or_the_end_of_a_drain_ends_open_streams(tmp_path, toy_model, number, seconds):
    with serving(tmp_path, *toy_model, "--shutdown-timeout", seconds) as server:
        stream = server.sdk.completions.create(**ENDLESS)
        next(stream)
        engine = engine_of(server)
        server.process.send_signal(number)
        with pytest.raises(openai.APIError, match="closed"):
            list(islice(stream, 80_000))
        assert server.process.wait(PATIENCE) == 0
        assert not engine.is_running()


def test_a_server_that_is_killed_while_it_loads_leaves_no_replica(toy_model):
    command = [*HEADRACE, "serve", *toy_model, "--port", "0", "--data-parallel-size", "2"]
    with subprocess.Popen(command) as process:
        children = psutil.Process(process.pid).children
        wait_for(lambda: len(children()) == 2)
        engines = children()
        engines[0].suspend()
        process.kill()
    assert all(map(wait_until_gone, engines))
