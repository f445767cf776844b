"""Adapters as users name them: from Python, over HTTP, and when they are not fit to use."""

import asyncio
import json
import shutil

import anthropic
import httpx
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import LLM, LoRARequest, RequestError, SamplingParams, StartupError
from headrace.config.server import ServerConfig
from headrace.frontend.streams import Streams
from headrace.serving.app import build_app
from tests.checkpoints import SMALL_ENGINE, edit_json, write_checkpoint, write_tokenizer
from tests.matching import Reference
from tests.models.lora.adapters import SEVEN, Tuned

GREEDY = SamplingParams(temperature=0, max_tokens=6)
MESSAGES = [{"role": "user", "content": "the water turns the wheel"}]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    write_tokenizer(write_checkpoint(root / "base"))
    return root


@pytest.fixture(scope="module")
def tuned(root):
    return Tuned(root / "base", root / "allowed" / "mill", target_modules=SEVEN, lora_alpha=16)


@pytest.fixture(scope="module")
def llm(root):
    with LLM(root / "base", enable_lora=True, dtype="float32", **SMALL_ENGINE) as llm:
        yield llm


def test_python(llm, root, tuned):
    loras = [LoRARequest("mill", 1, tuned.folder), None]
    outputs = llm.chat([MESSAGES] * 2, GREEDY, lora_request=loras, use_tqdm=False)
    for output, reference in zip(outputs, (tuned, Reference(root / "base")), strict=True):
        prompt, answer = output.prompt_token_ids, list(output.outputs[0].token_ids)
        assert answer == reference.logits(prompt + answer)[len(prompt) - 1 : -1].argmax(-1).tolist()
    assert outputs[0].outputs[0].text != outputs[1].outputs[0].text


def test_a_link_that_moves_and_a_name_on_the_hub(llm, root, tuned, tmp_path, monkeypatch):
    def answer(path):
        lora = LoRARequest("mill", 1, path)
        return llm.chat(MESSAGES, GREEDY, lora_request=lora, use_tqdm=False)[0].outputs[0].text

    other = shutil.copytree(tuned.folder, tmp_path / "other")
    edit_json(other / CONFIG, lora_alpha=-16)
    assert answer(other) != answer(tuned.folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in (tuned.folder, other):
        (tmp_path / "latest").unlink(missing_ok=True)
        (tmp_path / "latest").symlink_to(folder)
        assert answer("~/latest") == answer(folder)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(other, tmp_path / "models--miller--mill" / "snapshots" / ("a" * 40))
    (tmp_path / "models--miller--mill" / "refs").mkdir()
    (tmp_path / "models--miller--mill" / "refs" / "main").write_text("a" * 40)
    assert answer("miller/mill") == answer(other)
    with pytest.raises(RequestError, match=f"is a file. Give the folder that holds {CONFIG}"):
        answer(other / WEIGHTS)


def configured(**entries):
    return lambda folder: edit_json(folder / CONFIG, **entries)


def holding(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def adding(*names):
    return holding(lambda tensors: tensors | {name: torch.ones(8, 8) for name in names})


def cut_to(length):
    return lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:length])


FAULTS = {
    "use_dora": configured(use_dora=True),
    "lora_bias": configured(lora_bias=True),
    "alora_invocation_tokens": configured(alora_invocation_tokens=[5]),
    "init_lora_weights='pissa_niter_4'": configured(init_lora_weights="pissa_niter_4"),
    "peft_type is IA3": configured(peft_type="IA3"),
    r"need \(4, ": configured(r=4),
    "rank of 0": configured(r=0),
    "lora_alpha": configured(lora_alpha="much"),
    "pattern": configured(rank_pattern={"(": 2}),
    "adapter_config.json is not valid": lambda folder: (folder / CONFIG).write_text('{"r": '),
    "has no adapter_config.json": lambda folder: (folder / CONFIG).unlink(),
    "pickle": lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"),
    "does not exist": shutil.rmtree,
    "cut short or damaged": cut_to(-1),
    "cut short, or is not": cut_to(20),
    "no tensors": holding(lambda tensors: {}),
    "has no lora_B": holding(lambda t: {n: t[n] for n in t if n != f"{Q}.lora_B.weight"}),
    "stored as I32": holding(lambda t: {name: t[name].int() for name in t}),
    "training the bias": adding(f"{Q}.base_layer.bias"),
    "embedding": adding("base_model.model.model.embed_tokens.lora_embedding_A"),
    r"layers\.9.*lacks": adding(*(f"{Q.replace('0', '9')}.lora_{h}.weight" for h in "AB")),
    r"q_proj have the shapes \(8, 8\).*trained on": adding(f"{Q}.lora_A.weight"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named(llm, tuned, tmp_path, cause):
    FAULTS[cause](folder := shutil.copytree(tuned.folder, tmp_path / "copy"))
    with pytest.raises(RequestError, match=f"'mill' cannot be used: .*{cause}"):
        llm.generate("the", lora_request=LoRARequest("mill", 1, folder))


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"r": 17}, "Raise max_lora_rank"), ({"modules_to_save": ["norm"]}, "modules_to_save")],
)
def test_what_peft_can_save_and_we_cannot_run(llm, root, tmp_path, config, cause):
    Tuned(root / "base", tmp_path, **config)
    with pytest.raises(RequestError, match=cause):
        llm.generate("the", lora_request=LoRARequest("mill", 1, tmp_path))


def serve(llm, use, **settings):
    async def main():
        streams = Streams(llm._dispatcher)
        app = build_app(ServerConfig(served_model_name=("base",), **settings), streams)
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://x"
        ) as http:
            await use(http)

    asyncio.run(main())


def test_every_api_chooses_by_the_model_name(llm, tuned):
    loras = {"mill": LoRARequest("", 1, tuned.folder), "base": None}
    outputs = llm.chat([MESSAGES] * 2, GREEDY, lora_request=[*loras.values()], use_tqdm=False)

    async def use(http):
        cards = (await http.get("/v1/models")).json()["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [
            ("base", None),
            ("mill", "base"),
        ]
        for name, output in zip(loras, outputs, strict=True):

            async def post(path, kind, name=name, **fields):
                answer = await http.post(path, json={"model": name, "temperature": 0, **fields})
                assert answer.json()["model"] == name
                return kind.model_construct(**answer.json())

            kinds, prompt = openai.types, output.prompt_token_ids
            plain = await post("/v1/completions", kinds.Completion, prompt=prompt, max_tokens=6)
            asked = {"messages": MESSAGES, "max_tokens": 6}
            chat = await post("/v1/chat/completions", kinds.chat.ChatCompletion, **asked)
            message = await post("/v1/messages", anthropic.types.Message, **asked)
            asked = {"input": MESSAGES, "max_output_tokens": 6}
            response = await post("/v1/responses", kinds.responses.Response, **asked)
            texts = plain.choices[0].text, chat.choices[0].message.content, message.content[0].text
            assert {*texts, response.output_text} == {output.outputs[0].text}
        # As in `run-batch`, whose rows are posted to such an app.
        assert (await http.post("/v1/load_lora_adapter", json={})).status_code == 404

    serve(llm, use, lora_modules=(json.dumps({"name": "mill", "path": str(tuned.folder)}),))


def test_loading_and_unloading(llm, root, tuned):
    outside = shutil.copytree(tuned.folder, root / "outside")
    (root / "allowed" / "link").symlink_to(outside)
    linked = shutil.copytree(tuned.folder, root / "allowed" / "linked")
    (linked / WEIGHTS).unlink()
    (linked / WEIGHTS).symlink_to(outside / WEIGHTS)

    async def use(http):
        async def status(action, name, **fields):
            body = {"lora_name": name, **fields}
            return (await http.post(f"/v1/{action}_lora_adapter", json=body)).status_code

        async def ask():
            body = {"model": "new", "prompt": "the", "max_tokens": 1}
            return (await http.post("/v1/completions", json=body)).status_code

        for path in (str(outside), "../outside", "link", "linked", "a/name", "\0", "x" * 999):
            assert await status("load", "new", lora_path=path) == 400
        assert await status("load", "base", lora_path="mill") == 400
        assert await ask() == 404
        assert await status("load", "new", lora_path="mill") == await ask() == 200
        assert await status("load", "new", lora_path="mill") == 400
        assert await status("load", "new", lora_path=str(tuned.folder), load_inplace=True) == 200
        assert await status("unload", "new") == 200
        assert await status("unload", "new") == await ask() == 404
        assert "/v1/load_lora_adapter" in (await http.get("/openapi.json")).json()["paths"]

    serve(llm, use, allowed_lora_path=str(root / "allowed"))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [(["{0}"], "NAME=PATH"), (["a={0}", "a={0}"], "already"), (["a={0}/none"], "does not exist")],
)
def test_a_bad_module_stops_the_server(llm, tuned, entries, cause):
    with pytest.raises(StartupError, match=cause):
        serve(llm, None, lora_modules=tuple(each.format(tuned.folder) for each in entries))
