import re
from pathlib import Path

import pytest

from headrace import LLM, StartupError
from headrace.cli import serve
from headrace.cli.flags import kinds_of, parse
from headrace.config.checking import build_settings
from headrace.config.engine import EngineConfig
from headrace.config.vllm import BY_NAME, DIFFERENCES, Difference
from tests.cli import vllm_page

OURS = {*dict(kinds_of(serve.Flags)), "config"}


def test_the_page_is_current():
    assert vllm_page.PAGE.read_text() == vllm_page.render(), "run `make docs`"


def test_the_table_has_each_flag_once_and_none_of_ours():
    assert not OURS & set(BY_NAME), "take these out of config/vllm.py"
    rows = [row for topic in DIFFERENCES.values() for row in topic]
    assert sum(len(row.flags.split()) for row in rows) == len(BY_NAME)


def test_every_flag_of_vllms_is_ours_or_in_the_table():
    _, _, flags = Path(__file__).with_name("vllm_flags.txt").read_text().partition("\n")
    assert not set(flags.replace("-", "_").split()) - OURS - set(BY_NAME)


def test_advice_names_only_flags_that_we_have():
    named = {flag for row in BY_NAME.values() for flag in re.findall(r"--([\w-]+)", row.advice)}
    assert named and {flag.replace("-", "_") for flag in named} <= OURS


def test_a_flag_that_we_have_wins_over_the_table(monkeypatch, tmp_path):
    monkeypatch.setitem(BY_NAME, "seed", Difference("seed", "Stale."))
    (file := tmp_path / "a.yaml").write_text("seed: 3")
    for flag in "--seed=3", f"--config={file}":
        assert parse("serve", serve.Flags, ["m", flag]).engine.seed == 3
    assert build_settings(EngineConfig, {"model": "m", "seed": 3}).seed == 3


def test_a_usual_command_line_and_file_are_taken(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        'uvicorn-log-level: "info"\nenable-chunked-prefill: true\nenable-sleep-mode: false\n'
        "tokenizer-mode: auto\nswap-space: 4\nmax-model-len: 64\n"
    )
    line = f"--config {file} --tool-call-parser hermes --enable-auto-tool-choice m -tp 2 -q=fp8"
    line += " --max-num-batched-tokens 8K --max-model-len auto --hf-overrides.a.b 2"
    assert vars(parse("serve", serve.Flags, line.split()).engine) == vars(
        EngineConfig(
            model="m",
            tensor_parallel_size=2,
            quantization="fp8",
            max_num_batched_tokens=8192,
            hf_overrides={"a": {"b": 2}},
        )
    )
    assert parse("serve", serve.Flags, ["--model", "m"]).engine.model == "m"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--cpu-offload-gb 4", "--quantization"),
        ("--no-enable-chunked-prefill", "cannot be turned off"),
        ("--tokenizer_mode=mistral", "Hugging Face's format"),
        ("-O3", "--compile"),
        ("-cc.mode 3", "--compile"),
        ("--grpc", "--grpc-port"),
    ],
)
def test_a_flag_that_we_lack_says_what_to_use(line, said):
    with pytest.raises(StartupError, match=said):
        parse("serve", serve.Flags, ["m", *line.split()])


def test_so_does_an_argument_of_llm():
    with pytest.raises(StartupError, match=r"^hf_token .* Set HF_TOKEN"):
        LLM("m", hf_token="secret")
    harmless = {"model": "m", "disable_log_stats": True, "cpu_offload_gb": 0, "hf_token": None}
    assert build_settings(EngineConfig, harmless) == EngineConfig(model="m")
