import re
from pathlib import Path

import pytest

from headrace.config.keys import TenantSettings, digest, read_tenants, with_key_from_environment
from headrace.config.server import ServerConfig
from headrace.errors import StartupError

FILE = "version: 1\ntenants:\n  - name: zoë\n    keys: [007, hush-hush]\n    weight: 2\n"
ZOE = TenantSettings(name="zoë", keys=("007", "hush-hush"), weight=2)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", api_key=None):
        (path := tmp_path / "keys.yaml").write_bytes(text.encode(encoding))
        return read_tenants(str(path), api_key)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "  \r\n\r\n"])
def test_it_reads_the_same_however_it_was_saved(read, encoding, end):
    assert read(FILE.replace("\n", end), encoding) == {
        digest(b"007"): ZOE,
        digest(b"hush-hush"): ZOE,
    }


def test_the_manuals_example_is_read(read):
    page = (Path(__file__).parents[2] / "docs/tenants.md").read_text()
    found = read(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1], api_key="k")
    assert found[digest(b"test")].models == ("small", "search-*")
    assert [each.name for each in found.values() if each.admin] == ["default", "ops"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# nothing\n", "is empty"),
        (FILE.replace("version: 1", "version: 2\nnew: 1"), "line 1: this release reads only"),
        (FILE.replace("version: 1\n", ""), "missing required field `version`"),
        (FILE.replace("weight", "wieght"), "line 5: wieght is unknown. Write weight"),
        (FILE + "    hush-hush: x\n", "line 6: this field is unknown"),
        (FILE + "    weight: 3\n", "line 6: weight is given twice"),
        (FILE + "    models:\n", "line 6: models is not valid"),
        (FILE + "    tokens_per_day: 1,000\n", "line 6: tokens_per_day is not valid"),
        (FILE + "\tadmin: true\n", "Indent with spaces"),
        (FILE.replace("zoë", "a/b"), "line 3: a name is made of"),
        (FILE.replace("hush-hush", "*hush-hush"), "line 4: not YAML"),
        (FILE.replace("hush-hush", "“hush-hush”"), "line 4: a key is made of ASCII"),
        (FILE.replace("hush-hush", "'sha256:hush'"), "64 hexadecimal digits"),
        (FILE + "  - {name: b, keys: hush-hush}\n", "line 6: this key is also one of zoë's"),
        (FILE + "  - {name: zoë, keys: [b]}\n", "line 6: the name zoë is taken"),
        (FILE + "  - {name: b, keys: []}\n", "at least one key"),
    ],
)
def test_a_fault_is_named_and_no_key_is_quoted(read, text, words):
    with pytest.raises(StartupError) as caught:
        read(text)
    assert words in str(caught.value) and "hush" not in str(caught.value)


def test_a_legacy_encoding_is_named(read):
    with pytest.raises(StartupError, match="Save it as UTF-8"):
        read(FILE, "cp1252")


def test_the_setting_wins_over_our_variable_and_that_over_vllms(monkeypatch):
    def key(**settings):
        return with_key_from_environment(ServerConfig(**settings)).api_key

    assert key() is None
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert key() == "theirs"
    monkeypatch.setenv("HEADRACE_API_KEY", "ours\n")
    assert (key(), key(api_key="given")) == ("ours", "given")
    monkeypatch.setenv("HEADRACE_API_KEY", "")
    with pytest.raises(StartupError, match="HEADRACE_API_KEY is empty"):
        key()
