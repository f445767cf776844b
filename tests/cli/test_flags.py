import subprocess
import sys
from importlib import import_module

import pytest

from headrace import __version__
from headrace.cli import COMMANDS, main, serve
from headrace.cli.flags import checked, kinds_of, parse
from headrace.config.engine import EngineConfig
from tests.cli import settings_page
from tests.serving.fixtures import headrace


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text() == settings_page.render(), "run `make docs`"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_settings_page_has_every_flag(command):
    flags = import_module("headrace.cli." + command.replace("-", "_")).Flags
    page = settings_page.PAGE.read_text().replace("`MODEL`", "`--model`")
    assert f"`{command}`" in page
    assert all(f"| `--{name.replace('_', '-')}` |" in page for name, _ in kinds_of(flags))


def test_version():
    assert headrace("--version").stdout == f"headrace {__version__}\n"


def test_help_lists_the_commands_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "headrace", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not {"tyro", "fastapi", "msgspec", "torch"} & imported


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_explains_the_engines_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    loads_no_model = command in ("selftest", "env")
    assert ("--device" if loads_no_model else "--max-model-len") in capsys.readouterr().out


def test_flags_are_spelled_as_vllms():
    line = "m --max-model-len 64 --enforce-eager --no-enable-prefix-caching --no-async-scheduling"
    line += ' --block_size=32 --hf-overrides {"rope_scaling":{"factor":2}}'
    assert checked(EngineConfig, parse("serve", serve.Flags, line.split()).engine) == EngineConfig(
        model="m",
        max_model_len=64,
        enforce_eager=True,
        enable_prefix_caching=False,
        async_scheduling=False,
        block_size=32,
        hf_overrides={"rope_scaling": {"factor": 2}},
    )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["serve", "m", "--gpu-memory-utilization", "2"], "gpu_memory_utilization"),
        (["serve", "m", "--port", "70000"], "port"),
        (["serve", "m", "--api-key", ""], "api_key"),
        (["serve", "m", "--api-key", "a", "b"], "--keys-file"),
        (["serve", "--api-key=a", "b", "m"], "--keys-file"),
        (["serve", "m", "--hf-overrides", "[1]"], "overrides"),
        (["serve", "m", "--hf-overrides", "{"], "overrides"),
        (["serve", "m", "--max-model-length", "8"], "--max-model-length"),
        (["serve", "./nowhere", "--port", "0"], "./nowhere"),
        (["bench", "m", "--request-rate", "0"], "request_rate"),
        (["bench", "--url", "nowhere"], "http://"),
        (["chat", "--url", "nowhere", "--dtype", "half"], "--dtype"),
        (["chat", "--url", "http://127.0.0.1:0", "--api-key", "a\r"], "--api-key"),
        (["swim"], "swim"),
    ],
    ids=str,
)
def test_a_mistake_is_named_with_no_traceback(arguments, named):
    result = headrace(*arguments)
    assert result.returncode in (1, 2), result.stderr
    assert named in result.stderr and "Traceback" not in result.stderr


@pytest.mark.hub
def test_an_unknown_model_gets_one_message():
    result = headrace("serve", "HuggingFaceTB/no-such-model", "--port", "0")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: ") and "no-such-model" in line


def test_served_names_are_told_from_the_model_or_the_error_says_how(capsys):
    for line in ("m {} --port 0", "m {}", "{} m", "{} --port 0 m"):
        flags = parse("serve", serve.Flags, line.format("--served-model-name a b").split())
        assert (flags.engine.model, flags.server.served_model_name) == ("m", ("a", "b")), line
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--served-model-name", "a", "b", "m", "--port", "0"])
    assert "put MODEL before it" in capsys.readouterr().err
