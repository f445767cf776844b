"""Real servers on loopback. A pytest plugin, so that every folder of tests shares the same ones."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

HEADRACE = [sys.executable, "-m", "headrace"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME, KEY, CONTEXT = "smol", "open-sesame", 512
PATIENCE = 120  # bounds a hang, and asserts nothing about speed


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def headrace(*arguments, stdin=""):
    command = [*HEADRACE, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE)


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self.url = wait_for(self._find_url)
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {KEY}"},
            timeout=PATIENCE,
            trust_env=False,
        )
        self.sdk = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    @property
    def log(self):
        return self._log_path.read_text()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        labels["model_name"] = NAME
        (value,) = (s.value for s in samples if (s.name, s.labels) == (f"vllm:{name}", labels))
        return value

    def _find_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Serving on (\S+)\n", self.log)
        return found and found[1]


@contextmanager
def serving(folder, *arguments, device="cpu"):
    log_path = folder / "server.log"
    flags = ["--port", "0", "--served-model-name", NAME, "--device", device]
    keyed = os.environ | {"HEADRACE_API_KEY": KEY}
    with log_path.open("w") as log:
        process = subprocess.Popen([*HEADRACE, "serve", *flags, *arguments], stderr=log, env=keyed)
    try:
        server = Server(process, log_path)
        with server.http, server.sdk:
            yield server
        assert "Traceback" not in server.log, server.log
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real model. Tests that use it carry the `hub` mark."""
    flags = ["--max-model-len", str(CONTEXT), "--dtype", "float32"]
    with serving(tmp_path_factory.mktemp("server"), MODEL, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """The arguments for a model with no weights to download and no tokenizer."""
    folder = tmp_path_factory.mktemp("toy")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 10_000,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 100_000,
        "rms_norm_eps": 1e-5,
    }
    (folder / "config.json").write_text(json.dumps(config))
    memory = ["--kv-cache-memory-bytes", str(2**26)]
    return [str(folder), "--load-format", "dummy", "--skip-tokenizer-init", *memory]


@pytest.fixture(scope="session")
def toy_server(tmp_path_factory, toy_model):
    with serving(tmp_path_factory.mktemp("server"), *toy_model) as running:
        yield running
