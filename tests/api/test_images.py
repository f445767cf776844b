"""Images through `LLM` and the official SDKs, all on one engine process with a tiny Qwen2.5-VL."""

import asyncio
import contextvars
import socket
import threading
from types import SimpleNamespace
from unittest.mock import patch

import anthropic
import httpx
import openai
import pytest
import uvicorn

from headrace import LLM, SamplingParams
from headrace.config.server import ServerConfig
from headrace.frontend.media.decoding import decode
from headrace.frontend.media.sources import Sources
from headrace.frontend.streams import Streams
from headrace.frontend.tenancy import tenant_name
from headrace.serving.app import build_app
from tests.checkpoints import SMALL_ENGINE
from tests.models.vision.tiny import RECIPES, Seen, data_url, picture, write_checkpoint
from tests.serving.fixtures import NAME, wait_for

MARK = RECIPES["qwen2_5_vl"].mark
WIDE, TALL, TOKENS = picture(50, 30), picture(24, 60, 1), 6
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
# What each API's conversations should come to, under the tiny checkpoint's template.
PROMPTS = {
    "asked": f"user:This{MARK}or{MARK}\nassistant:",
    "tool": f"user:Look\nassistant:{CALL}\n"
    f"user:<tool_response>\nHere{MARK}{MARK}\n</tool_response>\nassistant:",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    reference = Seen(folder, write_checkpoint(folder, "qwen2_5_vl"))
    TALL.save(file := folder / "tall.png")
    settings = SMALL_ENGINE | {"dtype": "float32", "allowed_local_media_path": folder}
    with LLM(folder, **settings) as llm, socket.create_server(("127.0.0.1", 0)) as listener:
        greedy, data = SamplingParams(temperature=0, max_tokens=TOKENS), {"image": [WIDE, TALL]}
        prompts = [{"prompt": text, "multi_modal_data": data} for text in PROMPTS.values()]
        outputs = dict(zip(PROMPTS, llm.generate(prompts, greedy, use_tqdm=False), strict=True))
        (chatted,) = llm.chat(chat_messages(file.as_uri())["asked"], greedy, use_tqdm=False)

        app = build_app(ServerConfig(served_model_name=(NAME,)), Streams(llm._dispatcher))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", ws="none"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        wait_for(lambda: server.started)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield SimpleNamespace(
            url=url,
            gate=llm._dispatcher.gate,
            file=file.as_uri(),
            reference=reference,
            outputs=outputs,
            chatted=chatted,
            openai=openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0),
            anthropic=anthropic.Anthropic(base_url=url, api_key="none", max_retries=0),
        )
        server.should_exit = True
        thread.join()


def expected(served, case):
    output = served.outputs[case]
    return output.outputs[0].text, len(output.prompt_token_ids)


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat_messages(second):
    wide, tall = ({"type": "image_url", "image_url": {"url": u}} for u in (data_url(WIDE), second))
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return {
        "asked": [{"role": "user", "content": [text("This"), wide, text("or"), tall]}],
        "tool": [
            {"role": "user", "content": "Look"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": [text("Here"), wide, tall]},
        ],
    }


def test_offline_answers_are_those_of_transformers(served):
    for case, output in served.outputs.items():
        prompt, answer = output.prompt_token_ids, output.outputs[0].token_ids
        assert prompt == served.reference.show(PROMPTS[case], [WIDE, TALL])
        logits = served.reference.logits(prompt + answer[:-1])
        assert answer == logits[-TOKENS:].argmax(-1).tolist()
    assert served.chatted.outputs == served.outputs["asked"].outputs


@pytest.mark.parametrize("case", PROMPTS)
def test_chat_completions(served, case):
    messages = chat_messages(served.file)[case]
    reply = served.openai.chat.completions.create(
        model=NAME, messages=messages, temperature=0, max_tokens=TOKENS
    )
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == expected(served, case)
    # The pixels are those that were given offline, and so the prefix is cached.
    assert reply.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens - 16
    counted = httpx.post(f"{served.url}/tokenize", json={"messages": messages}, trust_env=False)
    assert counted.json()["tokens"] == served.outputs[case].prompt_token_ids


@pytest.mark.parametrize("case", PROMPTS)
def test_responses(served, case):
    urls = data_url(WIDE), served.file
    wide, tall = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
    this, other, here = (text(words, "input_text") for words in ("This", "or", "Here"))
    items = {
        "asked": [{"role": "user", "content": [this, wide, other, tall]}],
        "tool": [
            {"role": "user", "content": "Look"},
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [here, wide, tall]},
        ],
    }
    create, fields = served.openai.responses.create, {"temperature": 0, "max_output_tokens": TOKENS}
    reply = create(input=items[case], **fields)
    assert (reply.output_text, reply.usage.input_tokens) == expected(served, case)

    # So short a request would be read on the event loop, but for the images that it refers to.
    def read(self, url, read=Sources.read):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return read(self, url)

    with patch.object(Sources, "read", autospec=True, side_effect=read) as reads:
        later = create(input="And?", previous_response_id=reply.id, **fields)
    assert reads.call_count == 2
    assert later.usage.input_tokens_details.cached_tokens >= reply.usage.input_tokens - 16


@pytest.mark.parametrize("case", PROMPTS)
def test_anthropic(served, case):
    encoded = {"type": "base64", "media_type": "image/png", "data": data_url(WIDE).split(",")[1]}
    sources = encoded, {"type": "url", "url": served.file}
    wide, tall = ({"type": "image", "source": source} for source in sources)
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Here"), wide, tall]}
    messages = {
        "asked": [{"role": "user", "content": [text("This"), wide, text("or"), tall]}],
        "tool": [
            {"role": "user", "content": "Look"},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ],
    }[case]
    reply = served.anthropic.messages.create(
        model=NAME, messages=messages, max_tokens=TOKENS, extra_body={"temperature": 0}
    )
    counted = served.anthropic.messages.count_tokens(model=NAME, messages=messages)
    assert (reply.content[0].text, counted.input_tokens) == expected(served, case)


def test_an_image_that_is_refused_says_why(served):
    with pytest.raises(openai.BadRequestError, match=r"Image 2 .* allowed_media_domains") as caught:
        served.openai.chat.completions.create(
            model=NAME, messages=chat_messages(f"{served.url}/health")["asked"]
        )
    assert (caught.value.param, caught.value.code) == ("messages", "invalid_image")
    with pytest.raises(openai.BadRequestError, match="image_url"):
        content = [{"type": "input_image", "file_id": "file-a"}]
        served.openai.responses.create(input=[{"role": "user", "content": content}])
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    with pytest.raises(
        anthropic.BadRequestError, match=r"could not process image\. Image 1 is not"
    ):
        messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
        served.anthropic.messages.create(model=NAME, messages=messages, max_tokens=1)


def test_a_tenant_finds_only_its_own_images_decoded_already(served):
    def decoded(tenant):
        tenant_name.set(tenant)
        with patch("headrace.frontend.media.decoding.decode", wraps=decode) as spy:
            served.gate.chat_prompt(chat_messages(served.file)["asked"])
        return spy.call_count

    assert [contextvars.copy_context().run(decoded, tenant) for tenant in "aab"] == [2, 0, 2]
