"""A server under test, with made-up weights, and what its processes use."""

import json
import re
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from serving import write_tokenizer

START_SECONDS = 300
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "float32",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 2048,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


class NotServingError(Exception):
    pass


def write_model(folder: Path, config: dict[str, Any]) -> list[str]:
    """Returns the arguments that load it."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat.jinja").write_text(TEMPLATE)
    write_tokenizer(folder, config["vocab_size"])
    template = f"--chat-template={folder / 'chat.jinja'}"
    return [str(folder), "--load-format=dummy", template, "--served-model-name=base"]


class Subject:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self._log = process, log
        self.port = self.await_number(r"Serving on \S*:(\d+)")
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def await_number(self, pattern: str) -> int:
        """From the log, where the server names its ports and the size of its pool."""
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(pattern, self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise NotServingError(f"The server did not start:\n{self.log[-4000:]}")
            time.sleep(0.1)
        return int(found[1])

    def metrics(self) -> Counter[str]:
        """Each name's sum over its labels."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/metrics", timeout=60) as response:
            text = response.read().decode()
        sums: Any = Counter()
        for name, value in re.findall(r"^([\w:]+)(?:\{.*\})? (\S+)$", text, re.MULTILINE):
            sums[name] += float(value)
        return sums

    def processes(self) -> Iterator[tuple[str, psutil.Process]]:
        """Each under the last word of the module that it runs. Compilers are left out."""
        yield "server", (root := psutil.Process(self.process.pid))
        for child in root.children(recursive=True):
            with suppress(psutil.Error):
                if modules := re.findall(r"headrace(?:\.\w+)*\.(\w+)", " ".join(child.cmdline())):
                    yield modules[-1], child

    def device_mebibytes(self) -> int:
        """What its processes hold of NVIDIA GPUs.

        In a container the driver may know them by other ids. Every program then counts: run alone.
        """
        rows = _ask_driver("--query-compute-apps=pid,used_memory")
        if not rows or self.process.poll() is not None:
            return 0
        pids = {process.pid for _, process in self.processes()}
        return sum(used for pid, used in rows if pid in pids) or sum(used for _, used in rows)


@contextmanager
def served(arguments: list[str], log: Path) -> Iterator[Subject]:
    command = [sys.executable, "-m", "headrace", "serve", *arguments, "--port=0"]
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield Subject(process, log)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def resident_bytes(process: psutil.Process) -> int:
    """PSS without mapped files, whose share moves whenever another program loads torch."""
    with suppress(OSError):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        if sizes := re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup):
            return 1024 * sum(map(int, sizes))
    return process.memory_info().rss


def device_size() -> int:
    """The first NVIDIA GPU's MiB, or 0."""
    return next((size for (size,) in _ask_driver("--query-gpu=memory.total")), 0)


def _ask_driver(query: str) -> list[list[int]]:
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError):
        text = subprocess.check_output(command, text=True, timeout=20)
        return [[*map(int, line.split(","))] for line in re.findall(r"(?m)^\d+(?:, \d+)*$", text)]
    return []
