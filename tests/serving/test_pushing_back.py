"""What needs no engine: quotas, the queue's rooms, settings and the log."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import httpx
import pytest

from headrace.api.backend import Backend
from headrace.api.faults import PushedBack, TimedOut
from headrace.api.tenancy.tenant import Tenant
from headrace.api.tenancy.visit import Limits, Visit
from headrace.config.engine import EngineConfig
from headrace.config.keys import TenantSettings
from headrace.config.server import ServerConfig
from headrace.errors import RequestError, StartupError
from headrace.frontend.gate import Job
from headrace.frontend.generation import Generation
from headrace.frontend.media import sources
from headrace.frontend.params import SamplingParams
from headrace.frontend.streams import Stream
from headrace.protocol.request import Request, Update
from headrace.serving.app import build_app
from headrace.serving.cors import cors_options
from headrace.serving.discretion import withhold_messages
from headrace.serving.tenants import Tenants
from headrace.serving.tls import check_tls


def settings(**fields):
    return TenantSettings(name="t", keys=(), **fields)


def test_a_quota_is_back_when_retry_after_says_and_saves_up_no_more_than_its_size():
    now = 0.0
    tenant = Tenant(settings(tokens_per_minute=120, requests_per_minute=60), clock=lambda: now)
    now += 3600
    tenant.count_tokens(100, 59)
    with pytest.raises(PushedBack, match="tokens_per_minute") as caught:
        tenant.check()
    assert caught.value.retry_after == 20
    now += 19
    with pytest.raises(PushedBack):
        tenant.check()
    now += 1
    tenant.check()


def test_a_tenant_with_only_adapters_cannot_reach_the_base():
    async def scene():
        backend = Backend(["base", "alias"], SimpleNamespace(dispatcher=None), None)
        backend.adapters = {"ours-1": "a", "theirs": "b"}
        Visit(Tenant(settings(models=("ours-*",))), Limits()).make_current()
        assert backend.offered == [backend.serving("ours-1").name] == ["ours-1"]
        for model in None, "alias", "theirs":
            with pytest.raises(RequestError, match=r"This server has 'ours-1'\.$"):
                backend.serving(model)

    asyncio.run(scene())


def test_a_request_that_runs_out_of_time_is_ended_and_pays_for_its_unread_tokens():
    job, closed = Job(None, SamplingParams(), [Request(0, [1, 2], 99)]), []
    generation, tenant = Generation("r", job, None), Tenant(settings())

    @contextmanager
    def open_stream(name, job):
        generation.apply(0, Update(0, [5]))
        try:
            yield Stream(generation)
        finally:
            closed.append(name)

    async def stall(position, output):
        generation.apply(0, Update(0, [6, 7]))
        await asyncio.Event().wait()

    async def scene():
        Visit(tenant, Limits(request_timeout=0.05)).make_current()
        await backend.run("r", [job], 0, stall)

    streams = SimpleNamespace(dispatcher=None, open=open_stream)
    backend = Backend(["m"], streams, lambda *_: nullcontext(lambda output: None))
    with pytest.raises(TimedOut, match="request_timeout") as caught:
        asyncio.run(scene())
    assert backend.status_of(caught.value) == 504 and closed == ["r-0"]
    assert (tenant.usage.prompt_tokens, tenant.usage.completion_tokens) == (2, 3)


@pytest.mark.parametrize(("bounded", "status"), [(True, 503), (False, 400)])
def test_bodies_share_a_room_except_in_a_batch(bounded, status):
    config = ServerConfig(served_model_name=("m",), max_queued_body_bytes=100)
    streams = SimpleNamespace(dispatcher=SimpleNamespace(gate=SimpleNamespace(takes_images=False)))
    transport = httpx.ASGITransport(build_app(config, streams, Tenants(config, bounded=bounded)))

    async def scene():
        async def post(content):
            headers = {"content-type": "application/json"}
            return (await client.post("/v1/messages", content=content, headers=headers)).status_code

        async def in_two_parts():
            yield b" " * 90
            assert await post(b" " * 20) == status
            yield b" " * 90

        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            assert await post(in_two_parts()) == await post(b" " * 20) == 400  # it is not JSON

    asyncio.run(scene())


def test_downloads_wait_their_turn(monkeypatch):
    inside, peaks = [], []

    async def download(self, address):
        inside.append(address)
        peaks.append(len(inside))
        await asyncio.sleep(0.02)
        inside.pop()

    monkeypatch.setattr(sources.Sources, "_download", download)
    monkeypatch.setattr(sources, "_downloads", threading.Semaphore(2))
    read = sources.Sources(EngineConfig(model="m")).read
    threads = [threading.Thread(target=read, args=["http://127.0.0.1/"]) for _ in range(6)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert len(peaks) == 6 and max(peaks) <= 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"ssl_keyfile": __file__}, "needs ssl_certfile"),
        ({"ssl_certfile": "/no/such.pem"}, "No such file"),
        ({"ssl_certfile": __file__}, "PEM certificate"),
        ({"ssl_certfile": __file__, "ssl_ca_certs": __file__}, "both ssl_ca_certs and"),
        ({"allowed_origins": ("https://example.com/",)}, "no path"),
        ({"allowed_origins": ("[*]",)}, "not a JSON list"),
    ],
)
def test_bad_settings_are_named(fields, words):
    with pytest.raises(StartupError, match=words):
        check_tls(ServerConfig(**fields))
        cors_options(ServerConfig(**fields))


def test_a_traceback_has_types_and_frames_but_no_messages(caplog):
    prompt, before = "my diary", logging.getLogRecordFactory()
    withhold_messages()
    try:
        try:
            {}[prompt]
        except KeyError as error:
            raise ExceptionGroup(prompt, [error]) from None
    except ExceptionGroup as error:
        logging.getLogger("a.library").exception(f"It ended with {error!r}")
    finally:
        logging.setLogRecordFactory(before)
    assert "KeyError" in caplog.text and "{}[prompt]" in caplog.text
    assert prompt not in caplog.text


def test_the_hubs_telemetry_is_off():
    code = "import headrace.models.files, huggingface_hub.constants as c; "
    code += "assert c.HF_HUB_DISABLE_TELEMETRY"
    kept = {k: v for k, v in os.environ.items() if "TELEMETRY" not in k and k != "DO_NOT_TRACK"}
    subprocess.run([sys.executable, "-c", code], env=kept, check=True)
