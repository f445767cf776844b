import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from headrace.config.server import ServerConfig
from headrace.serving.app import build_app
from tests.serving.fixtures import HEADRACE, KEY, NAME, PATIENCE, headrace, wait_for

ENDLESS = {"prompt": [[1, 2], [3]], "n": 2, "max_tokens": 90_000}


def app_without_engine(failure=None):
    gate = SimpleNamespace(takes_images=False)
    dispatcher = SimpleNamespace(engine=SimpleNamespace(failure=failure, outage=failure), gate=gate)
    config = ServerConfig(served_model_name=(NAME,))
    return build_app(config, SimpleNamespace(dispatcher=dispatcher))


def post_and_stay(server, body, declared_extra=0):
    url, content = httpx.URL(server.url), json.dumps(body)
    connection = socket.create_connection((url.host, url.port))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content) + declared_extra}\r\n"
        f"\r\n{content}".encode()
    )
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_pages(toy_server, stream):
    aborted = toy_server.metric("request_success_total", finished_reason="abort")
    with post_and_stay(toy_server, ENDLESS | {"stream": stream}):
        wait_for(lambda: toy_server.metric("num_requests_running") == 4)
        assert toy_server.metric("kv_cache_usage_perc") > 0
    wait_for(lambda: toy_server.metric("num_requests_running") == 0)
    assert toy_server.metric("kv_cache_usage_perc") == 0
    assert toy_server.metric("request_success_total", finished_reason="abort") == aborted + 4


def test_a_client_that_leaves_in_mid_request_leaves_no_traceback(toy_server):
    with post_and_stay(toy_server, ENDLESS, declared_extra=1):
        toy_server.http.get("/health")
    assert toy_server.sdk.completions.create(model=NAME, prompt=[1], max_tokens=1).choices
    assert "Traceback" not in toy_server.log


def test_a_request_far_larger_than_the_engines_socket_buffer_is_answered(toy_server):
    prompt = list(range(1000, 3000))
    answer = toy_server.sdk.completions.create(model=NAME, prompt=prompt, n=512, max_tokens=1)
    assert len(answer.choices) == 512


def test_metrics_count_what_was_served(toy_server):
    def read():
        return {name: toy_server.metric(name) for name in expected}

    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 6,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "num_requests_waiting": 0,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
    }
    before = read()
    ended = toy_server.metric("request_success_total", finished_reason="length")
    for _ in range(2):
        toy_server.sdk.completions.create(model=NAME, prompt=[99] * 40, max_tokens=3)
    assert {name: value - before[name] for name, value in read().items()} == expected
    assert toy_server.metric("request_success_total", finished_reason="length") == ended + 2


def test_the_key_guards_every_route_but_the_probes(toy_server):
    paths = app_without_engine().openapi()["paths"]
    routes = {(method, path) for path, methods in paths.items() for method in methods}
    documented = (Path(__file__).parents[2] / "docs/server.md").read_text()
    assert all(f"`{method.upper()} {path}`" in documented for method, path in routes)
    guarded = routes - {("get", "/health"), ("get", "/ready")}
    guarded |= {("get", "/not-yet-a-route"), ("get", "/health/x")}
    assert ("get", "/metrics") in guarded and ("post", "/v1/completions") in guarded

    with httpx.Client(base_url=toy_server.url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == stranger.get("/ready").status_code == 200
        for value in ("", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", KEY, b"Bearer \xff"):
            headers = {"authorization": value} if value else {}
            for method, path in guarded:
                reply = stranger.request(method, path, headers=headers)
                assert reply.status_code == 401, (method, path, value)
                if path.startswith("/v1/messages"):
                    assert reply.json()["error"]["type"] == "authentication_error"
                else:
                    assert reply.json()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize("path", ["/docs", "/redoc"])
def test_there_is_no_docs_page(toy_server, path):
    reply = toy_server.http.get(path)
    assert reply.status_code == 404 and path in reply.json()["error"]["message"]


def test_a_dead_engine_is_a_503():
    async def ask():
        transport = httpx.ASGITransport(app_without_engine("It died."))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            streamed = await client.post("/v1/completions", json={"prompt": "a", "stream": True})
            return streamed, await client.get("/health"), await client.get("/ready")

    for reply in asyncio.run(ask()):
        assert (reply.status_code, reply.json()["error"]["message"]) == (503, "It died.")


def test_a_signal_during_the_load_leaves_no_process(toy_model):
    command = [*HEADRACE, "serve", *toy_model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        (engine,) = wait_for(psutil.Process(process.pid).children)
        process.terminate()
        _, log = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0 and "Traceback" not in log
    assert not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE


def test_a_busy_port_is_found_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = headrace("serve", "./nowhere", "--port", taken.getsockname()[1])
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "in use" in line and "--port" in line


def test_the_front_end_imports_no_torch():
    modules = "cli.serve", "cli.chat", "cli.bench", "serving.server", "bench.offline"
    imports = "; ".join(f"import headrace.{module}" for module in modules)
    check = f"{imports}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert "fastapi" in loaded and not {"torch", "transformers", "triton"} & set(loaded)


@pytest.mark.hub
@pytest.mark.skipif(sys.platform != "linux", reason="needs the list of a process's libraries")
def test_a_server_that_has_chatted_holds_no_torch(server):
    messages = [{"role": "user", "content": "Hi"}]
    server.sdk.chat.completions.create(model=NAME, messages=messages, max_tokens=1)
    front = psutil.Process(server.process.pid)
    holds_torch = [
        any("libtorch" in each.path for each in process.memory_maps())
        for process in (front, *front.children())
    ]
    assert not holds_torch[0]
    assert holds_torch.count(True) == 1  # the engine, and no process that checks grammars
