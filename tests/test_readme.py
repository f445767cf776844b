"""The README's examples as they stand, but for a smaller model and the test server's address."""

import re
from pathlib import Path

import pytest

from tests.serving.fixtures import KEY, MODEL, NAME

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
CLIENT, LIBRARY = re.findall(r"```python\n(.*?)```", README, re.S)
ITS_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def test_the_client_prints_an_answer(scripted, capsys):
    scripted.say("A channel.")
    code = CLIENT.replace("http://127.0.0.1:8000", scripted.url).replace(ITS_MODEL, NAME)
    assert scripted.url in code
    exec(code.replace('"none"', repr(KEY)), names := {})
    names["client"].close()
    assert capsys.readouterr().out == "A channel."


@pytest.mark.hub
def test_the_library_prints_text(capsys):
    exec(LIBRARY.replace(ITS_MODEL, MODEL), {})
    assert len(capsys.readouterr().out.split()) > 3


def test_its_make_targets_and_pages_exist():
    targets = set(re.findall(r"^make (\w+)", README, re.M))
    assert targets and targets <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M))
    pages = set(re.findall(r"\]\((docs/[\w-]+\.md)", README))
    assert pages and all((ROOT / page).exists() for page in pages)
