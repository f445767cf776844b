"""Real servers with several models."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anthropic
import grpc
import openai
import psutil
import pytest

from headrace.serving.openapi import BODIES
from tests.checkpoints import write_checkpoint, write_tokenizer
from tests.frontend.test_lifetime import wait_until_gone
from tests.serving.fixtures import HEADRACE, KEY, PATIENCE, Server, wait_for
from tests.serving.scripted import write_model
from tests.serving.test_tenants import CHANNEL, key, rpc

SCRIPTED = [sys.executable, "-m", "tests.serving.scripted"]
HELLO = [{"role": "user", "content": "the wheel"}]
ENDLESS = {"prompt": "the", "max_tokens": 90_000, "extra_body": {"ignore_eos": True}}


@contextmanager
def serving(folder, text, command=HEADRACE):
    (folder / "models.yaml").write_text(text)
    flags = ["--config", folder / "models.yaml", "--port", "0", "--api-key", KEY, "--device", "cpu"]
    with (folder / "server.log").open("w") as log:
        root = Path(__file__).parents[3]
        process = subprocess.Popen([*command, "serve", *flags], stderr=log, cwd=root)
    try:
        server = Server(process, folder / "server.log")
        server.children = psutil.Process(process.pid).children
        with server.http, server.sdk:
            yield server
        assert "Traceback" not in server.log, server.log
    finally:
        process.kill()
        process.wait()


def statuses(server):
    return {card.id: card.status for card in server.sdk.models.list()}


def chat(server, model):
    return server.sdk.chat.completions.create(
        model=model, messages=HELLO, max_tokens=8, temperature=0
    )


def test_two_checkpoints_take_turns_beside_three_that_cannot_load(tmp_path):
    for name, layers in ("one", 1), ("two", 2):
        shape = {"num_hidden_layers": layers, "max_position_embeddings": 100_000}
        write_tokenizer(write_checkpoint(tmp_path / name, **shape))
    (shutil.copytree(tmp_path / "one", tmp_path / "torn") / "model.safetensors").write_text("cut")
    text = f"""
        memory-budget-bytes: 3GiB
        max-memory-bytes: 2GiB
        kv-cache-memory-bytes: 128MiB
        models:
          - {{model: {tmp_path}/one, served-model-name: one}}
          - {{model: {tmp_path}/two, served-model-name: two}}
          - {{model: {tmp_path}/torn, served-model-name: torn, max-memory-bytes: 1GiB}}
          - {{model: {tmp_path}/two, served-model-name: large, max-memory-bytes: 1k}}
          - {{model: {tmp_path}/absent, served-model-name: absent}}
    """
    with serving(tmp_path, text) as server, ThreadPoolExecutor() as clients:
        assert server.http.get("/ready").status_code == 200 and not server.children()
        first = chat(server, "one")
        (engine,) = server.children()
        for name, cause in ("torn", "safetensors"), ("large", "never fit"), ("absent", "/absent"):
            with pytest.raises(openai.InternalServerError, match=f"not be loaded.*{cause}") as why:
                chat(server, name)
            assert (why.value.status_code, why.value.code) == (503, "model_unavailable")
            assert statuses(server)[name] == "failed" and why.value.response.headers["retry-after"]
        assert server.children() == [engine] and server.http.get("/health").status_code == 200

        with server.sdk.completions.create(model="one", stream=True, **ENDLESS) as stream:
            waiting = clients.submit(chat, server, "two")
            wait_for(lambda: server.http.get("/usage").json()["open_requests"] == 2)
            assert chat(server, "one").choices == first.choices and next(stream)
            assert server.children() == [engine] and not waiting.done()
        wait_for(lambda: statuses(server)["two"] == "loading")
        assert not engine.is_running() and statuses(server)["one"] == "stopped"
        (engine,) = wait_for(server.children)
        engine.suspend()  # so that the drain begins in mid-load
        metrics = server.http.get("/metrics").text
        assert 'headrace:model_loaded{model_name="one"} 0.0' in metrics
        assert 'vllm:request_success_total{finished_reason="abort",model_name="one"} 1.0' in metrics
        server.process.terminate()
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        engine.resume()
        second = waiting.result()
        assert (first.model, second.model) == ("one", "two") and first.choices != second.choices
        assert server.process.wait(PATIENCE) == 0 and not engine.is_running()


def test_a_server_that_is_killed_in_mid_load_leaves_no_engine(tmp_path, toy_model):
    text = f"""
        memory-budget-bytes: 2GiB
        skip-tokenizer-init: true
        models: [{{model: {toy_model[0]}, resident: true, max-memory-bytes: 2GiB}}]
    """
    with serving(tmp_path, text) as server:
        (engine,) = wait_for(server.children)
        engine.suspend()
        assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        server.process.kill()
        assert wait_until_gone(engine)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Each model answers with its own name, and has its own context length."""
    folder = tmp_path_factory.mktemp("pair")
    for name in "left", "right":
        (folder / name).mkdir()
        write_model(folder / name)
        (folder / name / "script.json").write_text(json.dumps([name] * 50))
    tenants = [
        {"name": "all", "keys": ["key-of-all"]},
        {"name": "right", "keys": ["key-of-right"], "models": ["right"]},
    ]
    (folder / "keys.json").write_text(json.dumps({"version": 1, "tenants": tenants}))
    text = f"""
        memory-budget-bytes: 1GiB
        keys-file: {folder}/keys.json
        grpc-port: 0
        models:
          - {{model: {folder}/left, served-model-name: left, max-model-len: 100}}
          - {{model: {folder}/right, served-model-name: [right, other], max-model-len: 200}}
    """
    with serving(folder, text, SCRIPTED) as server:
        address = wait_for(lambda: re.search(r"gRPC on (\S+)\n", server.log))[1]
        with grpc.insecure_channel(address, CHANNEL) as server.channel:
            yield server


def test_every_api_goes_by_model(pair):
    assert [*statuses(pair)] == ["left", "right", "other"]
    stored = []
    for asked, name, context in ("left", "left", 100), ("other", "right", 200):
        assert chat(pair, asked).choices[0].message.content == name
        assert pair.sdk.completions.create(model=asked, prompt="a").choices[0].text == name
        stored.append(pair.sdk.responses.create(model=asked, input="a").id)
        with anthropic.Anthropic(base_url=pair.url, api_key=KEY) as sdk:
            assert sdk.messages.create(model=asked, messages=HELLO, max_tokens=9).model == name
        tokens = pair.http.post("/tokenize", json={"model": asked, "prompt": "a"}).json()
        assert tokens["max_model_len"] == pair.sdk.models.retrieve(asked).max_model_len == context
        parts = rpc(pair, "all", "Generate", model=asked, text="a")
        assert "".join(delta.text for part in parts for delta in part.deltas) == name
        assert rpc(pair, "all", "GetModelInfo", model=asked).max_model_len == context
    assert [pair.sdk.responses.retrieve(id).output_text for id in stored] == ["left", "right"]
    assert not rpc(pair, "all", "Abort", request_id="none").found
    with pytest.raises(openai.BadRequestError, match="runner set to pooling"):
        pair.sdk.embeddings.create(model="right", input="a")
    with pytest.raises(openai.BadRequestError, match="does not take recordings"):
        pair.sdk.audio.transcriptions.create(model="right", file=b"a")
    paths = pair.http.get("/openapi.json").json()["paths"]
    served = {path for path in paths if "post" in paths[path]}
    assert served == {path for path in BODIES if "lora_adapter" not in path}


def test_a_request_that_is_refused_loads_nothing(pair):
    def post(tenant, path="/v1/completions", **fields):
        return pair.http.post(path, json={"prompt": "a"} | fields, headers=key(tenant))

    assert post("right").json()["model"] == "right"
    listed = pair.http.get("/v1/models", headers=key("right")).json()["data"]
    assert [card["id"] for card in listed] == ["right", "other"]
    assert pair.http.get("/v1/models/left", headers=key("right")).status_code == 404
    assert post("right", model="left").json()["error"]["message"].endswith("'right', 'other'.")
    assert post("nobody", model="left").status_code == 401
    assert post("all", model="left", max_tokens="many").status_code == 400
    refusal = post("all", "/v1/messages", model="up", messages=HELLO, max_tokens=1)
    assert refusal.json()["error"]["type"] == "not_found_error"
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        rpc(pair, "right", "Tokenize", model="left", text="a")
    assert statuses(pair)["left"] == "stopped"

    before = pair.http.get("/usage", headers=key("all")).json()["requests"]
    for _ in range(2):
        assert rpc(pair, "all", "GetModelInfo").names == ["left"]
    assert pair.http.get("/usage", headers=key("all")).json()["requests"] == before + 1
