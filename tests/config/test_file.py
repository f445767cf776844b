import re
from pathlib import Path

import pytest

from headrace import StartupError
from headrace.cli import run_batch, selftest, serve
from headrace.cli.flags import kinds_of, parse
from headrace.config.file import read_file

KINDS = dict(kinds_of(serve.Flags))
SAMPLE = "# Größe\nmodel: org/größe\nport: 81\nchat-template: |\n  a\n  b\ndevice-ids:\n  - 1\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "serve.yaml"


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_file(str(path), KINDS)


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("revision: 010", "revision", "010"),
        ("revision: 1e3", "revision", "1e3"),
        ("revision: 2024-05-01", "revision", "2024-05-01"),
        ("revision: 'null'", "revision", "null"),
        ("revision: null", "revision", None),
        ("api-key: [1.10]", "api_key", "1.10"),
        ("served-model-name: no", "served_model_name", ("no",)),
        ("enforce_eager: Yes", "enforce_eager", True),
        ("enable-prefix-caching: off", "enable_prefix_caching", False),
        ("no-enable-prefix-caching: true", "enable_prefix_caching", False),
        ("max-model-len: 1e3", "max_model_len", 1000),
        ("max-model-len: 25.6k", "max_model_len", 25_600),
        ("max-model-len: 32K", "max_model_len", 32_768),
        ("max-model-len: -1", "max_model_len", None),
        ("kv-cache-memory-bytes: 1.5 GiB", "kv_cache_memory_bytes", 3 << 29),
        ("gpu-memory-utilization: 5e-1", "gpu_memory_utilization", 0.5),
        ("block-size: 32", "block_size", 32),
        ("hf-overrides: {0: [1e6, 'no', x, 2]}", "hf_overrides", {"0": [1e6, "no", "x", 2]}),
        ("""hf-overrides: '{"a": true}'""", "hf_overrides", {"a": True}),
        ("hf-overrides.a.b: 2", "hf_overrides", {"a": {"b": 2}}),
        ("hf-overrides: {y: 2, <<: {x: 1, y: 1}}", "hf_overrides", {"y": 2, "x": 1}),
        ("lora-modules: [{name: a, path: b}]", "lora_modules", ('{"name": "a", "path": "b"}',)),
    ],
)
def test_a_value_is_read_by_its_settings_type(path, text, name, value):
    assert repr(read(path, text)) == repr({name: value})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max-model-length: 8", "Did you mean max-model-len?"),
        ("max_num_seqs: 1", "on line 1 too"),
        ("hf-overrides: {a: 1, a: 2}", "on line 2 too"),
        ("port: 010", "no leading zero"),
        ("port: 1:30", "expected a number"),
        ("port: 1.5", "whole number"),
        ("port: 70000", "<= 65535"),
        ("port: [1, 2]", "one value"),
        ("seed: 1e99", "beyond 64 bits"),
        ("api-key:", "A value is missing"),
        ("api-key: \u201csecret\u201d", "curly"),
        ("api-key: !secret", "in quotes"),
        ('api-key: "secret\\q"', "single quotes"),
        ("dtype: int3", "one of auto, bfloat16"),
        ("enforce-eager: 2", "true or false"),
        ("hf-overrides: {a: no}", "two readings"),
        ("hf-overrides: {a: 010}", "two readings"),
        ("hf-overrides: [1]", "expected `object`"),
        ("\tport: 1", "Indent with spaces"),
        ("---\nport: 1", "single document"),
        ("cpu-offload-gb: 4", "--quantization"),
    ],
)
def test_a_mistake_is_named_with_its_line(path, text, said):
    with pytest.raises(StartupError, match=f"line 2: .*{re.escape(said)}") as raised:
        read(path, f"max-num-seqs: 2\n{text}\n")
    assert "secret" not in str(raised.value).replace(str(path), "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(path, encoding):
    expected = {"model": "org/größe", "port": 81, "chat_template": "a\nb\n", "device_ids": (1,)}
    assert read(path, SAMPLE.replace("\n", "\r\n").encode(encoding)) == expected


def test_what_is_no_file_of_settings_is_refused(path):
    assert read(path, "# nothing yet") == {}
    for text, said in [
        (SAMPLE.encode("cp1252"), "UTF-8"),
        ("port:80", "with that space"),
        ("hf-overrides: &a {a: *a}", "holds itself"),
    ]:
        with pytest.raises(StartupError, match=said):
            read(path, text)
    with pytest.raises(StartupError, match="Could not read"):
        read_file(str(path.parent), KINDS)


def test_flags_win_over_the_manuals_file(path):
    page = (Path(__file__).parents[2] / "docs/config-file.md").read_text()
    path.write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    flags = parse("serve", serve.Flags, ["--config", str(path)])
    assert (flags.server.port, flags.engine.max_model_len) == (8080, 8192)
    assert flags.engine.model.endswith("Instruct") and not flags.engine.enable_prefix_caching
    line = f"other --port 8000 --config={path} --enable-prefix-caching --served-model-name a"
    flags = parse("serve", serve.Flags, f"{line} --speculative-config.more 3".split())
    assert (flags.server.port, flags.server.served_model_name) == (8000, ("a",))
    assert flags.engine.model == "other" and flags.engine.enable_prefix_caching
    assert flags.engine.speculative_config == {"method": "suffix", "more": 3}


def test_other_commands_read_a_file_too(path):
    path.write_text("model: m\ninput-file: in\n")
    flags = parse("run-batch", run_batch.Flags, ["--config", str(path), "-o", "out"])
    assert (flags.engine.model, flags.batch.input_file, flags.batch.output_file) == (
        "m",
        "in",
        "out",
    )
    with pytest.raises(SystemExit, match="2"):
        parse("run-batch", run_batch.Flags, ["--config", str(path)])
    path.write_text("compile: true")
    assert parse("selftest", selftest.Flags, ["--config", str(path)]).compile
