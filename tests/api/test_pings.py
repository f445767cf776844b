"""OpenAI's streams while a request waits, as the openai SDK reads them."""

import asyncio
from types import SimpleNamespace

import httpx
import openai
import pytest
from fastapi import FastAPI

from headrace.api import pings
from headrace.api.backend import Backend
from headrace.api.openai.responses.routes import responses_routes
from headrace.api.openai.routes import openai_routes
from headrace.config.engine import EngineConfig
from headrace.frontend.gate import Gate
from headrace.frontend.outputs import CompletionOutput, RequestOutput
from headrace.frontend.tokenizer import Tokenizer
from headrace.protocol.cache import Capacity
from headrace.protocol.messages import Ready
from tests.serving.scripted import write_model

ASK = {"model": "m", "stream": True}


@pytest.fixture
def app(tmp_path, monkeypatch):
    async def run(name, jobs, arrived, deliver):
        for _ in range(5):
            await asyncio.sleep(pings.SILENT_SECONDS)
        answer = CompletionOutput(0, "Hi", [7], finish_reason="stop")
        await deliver(0, RequestOutput(name, None, [5], outputs=[answer]))

    monkeypatch.setattr(pings, "SILENT_SECONDS", 0.002)
    write_model(tmp_path)
    ready = Ready(Capacity(99, 16, 99, 16, 99), 300)
    gate = Gate(EngineConfig(model=str(tmp_path)), tmp_path, Tokenizer(tmp_path), ready)
    dispatcher = SimpleNamespace(engine=SimpleNamespace(failure=None), gate=gate)
    backend = Backend(["m"], SimpleNamespace(dispatcher=dispatcher), None)
    backend.run = run
    app = FastAPI()
    app.include_router(openai_routes(backend))
    app.include_router(responses_routes(backend))
    return app


def test_a_wait_is_filled_with_comments_that_the_sdk_skips(app):
    bodies = []

    async def keep(response):
        bodies.append(await response.aread())

    async def scene():
        http = httpx.AsyncClient(
            transport=httpx.ASGITransport(app), event_hooks={"response": [keep]}
        )
        async with openai.AsyncOpenAI(
            base_url="http://test/v1", api_key="k", http_client=http
        ) as sdk:
            chat = await sdk.chat.completions.create(messages=[{"role": "user"}], **ASK)
            assert [chunk.choices[0].delta.content async for chunk in chat] == ["Hi"]
            plain = await sdk.completions.create(prompt="a", **ASK)
            assert [chunk.choices[0].text async for chunk in plain] == ["Hi"]
            events = [event async for event in await sdk.responses.create(input="a", **ASK)]
            assert events[-1].response.output_text == "Hi"
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(scene())
    assert [pings.COMMENT in body for body in bodies] == [True] * 3
