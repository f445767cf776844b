"""The real server over an engine that says what a test tells it to. It starts without torch.

    with scripted_serving(tmp_path) as server:
        server.say("<think>Hm.</think>" + call("paint", shade="teal"), "Done.")
        ...  # two requests, which get those answers one byte at a time
        assert "teal" in server.prompts[-1]

The script is not held to a request's grammar. The `scripted` fixture shares one such server.
"""

import json
import os
import select
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from headrace.engine.channel import Channel
from headrace.engine.client import EngineClient
from headrace.protocol.cache import Capacity
from headrace.protocol.messages import Command, Load, Progress, Ready, Report, Submit
from headrace.protocol.request import Update
from tests.serving.fixtures import KEY, NAME, Server

CONTEXT, END = 400_000, "<|im_end|>"
UNSCRIPTED = "Hello."
SPECIAL = [END, "<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]
TEMPLATE = """
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role + "\n" }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content }}
    {%- for each in message.tool_calls or [] %}<tool_call>{{ each.function | tojson }}</tool_call>
    {%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""


def call(name, /, **arguments):
    """A call as the default template's model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_model(folder, template=TEMPLATE, special=SPECIAL):
    """A model with no weights, whose tokens are the bytes and the `special` ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({s: i for i, s in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, *special])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    (folder / "config.json").write_text(json.dumps(config))
    config = {"eos_token": END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


class ScriptedServer(Server):
    def __init__(self, process, folder):
        super().__init__(process, folder / "server.log")
        self._folder = folder

    def say(self, *answers):
        """Set the next answers, in order, and forget the prompts so far."""
        (self._folder / "script.json").write_text(json.dumps(answers))
        (self._folder / "prompts.jsonl").write_text("")

    @property
    def prompts(self):
        """The text of each prompt that has reached the engine since `say`."""
        lines = (self._folder / "prompts.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]


@contextmanager
def scripted_serving(folder, *arguments, template=TEMPLATE, special=SPECIAL):
    write_model(folder, template, special)
    flags = ["--port", "0", "--api-key", KEY, "--served-model-name", NAME, *arguments]
    command = [sys.executable, "-m", "tests.serving.scripted", "serve", str(folder), *flags]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, stderr=log, cwd=Path(__file__).parents[2])
    try:
        server = ScriptedServer(process, folder)
        server.say()
        with server.http, server.sdk:
            yield server
        assert "Traceback" not in server.log, server.log
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    with scripted_serving(tmp_path_factory.mktemp("scripted")) as running:
        yield running


class ScriptedEngine(EngineClient):
    """Speaks the engine's protocol from a thread."""

    pid, gone = os.getpid(), True

    def __init__(self):
        ours, theirs = socket.socketpair()
        self._channel, self._far_end = Channel(ours, Report), Channel(theirs, Command)
        self._child, self.failure = ours, None  # all that is asked of a child is `close`
        self._writer = ThreadPoolExecutor(1)

    def kill(self, reason):
        self.failure = self.failure or reason

    def load(self, config, folder, replica):
        self._folder = folder
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        context = config.max_model_len or CONTEXT
        capacity = Capacity(context, 16, context, 16, context)
        self._far_end.send(Ready(capacity, self._tokenizer.get_vocab_size()))
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(EOFError, ConnectionError):
            while True:
                if not select.select([self._far_end.connection], [], [], 1)[0]:
                    self._far_end.send(Progress([], Load()))
                    continue
                for command in self._far_end.receive():
                    for request in command.requests if isinstance(command, Submit) else ():
                        self._answer(request)

    def _answer(self, request):
        with (self._folder / "prompts.jsonl").open("a") as prompts:
            print(json.dumps(self._tokenizer.decode(request.prompt, False)), file=prompts)
        script = self._folder / "script.json"
        answer, *later = json.loads(script.read_text()) or [UNSCRIPTED]
        script.write_text(json.dumps(later))
        tokens = self._tokenizer.encode(answer + END).ids
        finish = "stop" if len(tokens) <= request.max_tokens else "length"
        *others, last = tokens[: request.max_tokens]
        for token in others:
            self._far_end.send(Progress([Update(request.id, [token])], Load()))
        self._far_end.send(Progress([Update(request.id, [last], finish)], Load()))


if __name__ == "__main__":
    import runpy

    with patch("headrace.frontend.dispatcher.EngineClient", ScriptedEngine):
        runpy.run_module("headrace", run_name="__main__")
