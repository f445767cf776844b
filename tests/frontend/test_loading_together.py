"""Several models of one server load on threads, in a process that has not imported transformers."""

import json
import subprocess
import sys

from tests.checkpoints import write_tokenizer

PROGRAM = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from headrace.config.engine import EngineConfig
from headrace.frontend.tokenizer import Tokenizer
from headrace.models.vision.processor import open_processor

folder = Path(sys.argv[1])
with ThreadPoolExecutor() as threads:
    loads = [threads.submit(open_processor, EngineConfig(model="m"), folder) for _ in range(2)]
    loads.append(threads.submit(Tokenizer, folder))
print(*(type(load.result()).__name__ for load in loads))
"""


def test_image_processors_and_an_older_tokenizer_load_side_by_side(tmp_path):
    whole = write_tokenizer(tmp_path) / "tokenizer.json"
    files = {
        "vocab.json": json.loads(whole.read_text())["model"]["vocab"],
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"},
        "config.json": {"model_type": "qwen2_vl", "vision_config": {}},
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor"},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    whole.unlink()
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], text=True)
    assert printed.split() == ["Processor", "Processor", "Tokenizer"]
