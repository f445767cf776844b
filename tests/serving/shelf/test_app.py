"""The application in this process, over a scripted engine."""

import asyncio
import weakref

import httpx

from headrace.frontend import dispatcher
from headrace.serving.shelf.app import build_shelf
from headrace.serving.tenants import Tenants
from tests.serving.scripted import ScriptedEngine, write_model
from tests.serving.shelf.test_shelf import catalog, until

HELLO = {"messages": [{"role": "user", "content": "the wheel"}], "max_tokens": 2}


def test_nothing_keeps_a_stopped_models_tokenizer(tmp_path, monkeypatch):
    write_model(tmp_path)
    (tmp_path / "script.json").write_text("[]")
    monkeypatch.setattr(dispatcher, "EngineClient", ScriptedEngine)
    (entry,) = catalog([{"model": str(tmp_path)}], model_idle_timeout=0.01)
    app, shelf = build_shelf(entry.server, [entry], Tenants(entry.server))

    async def use():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        async with client, shelf.lend(None) as backend:
            for path in "/tokenize", "/v1/chat/completions", "/v1/messages", "/v1/responses":
                body = HELLO | {"model": backend.name, "input": "a"}
                assert (await client.post(path, json=body)).status_code == 200
            return weakref.ref(backend.dispatcher.tokenizer)

    async def scene():
        shelf.watch()
        tokenizer = await asyncio.create_task(use())
        await until(lambda: tokenizer() is None)

    asyncio.run(scene())
