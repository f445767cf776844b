"""The engine process: how it starts, how it ends, and what a failure costs."""

import asyncio
import gc
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import LLM, AsyncLLM, EngineError, SamplingParams, StartupError
from tests.checkpoints import SMALL_ENGINE, edit_json, random_prompts

POISON = 0
SCRIPT = f"""
import pathlib, sys
sys.path.append(pathlib.Path("not a string"))
from headrace import LLM, SamplingParams

llm = LLM(sys.argv[1], **{SMALL_ENGINE})
(output,) = llm.generate("the", SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
print(len(output.outputs[0].token_ids), "torch" in sys.modules, flush=True)
llm.generate("the", SamplingParams(max_tokens=None, ignore_eos=True, n=1000), use_tqdm=False)
"""


@pytest.fixture(scope="module")
def poisoned(model_folder, tmp_path_factory):
    """A model in which one token makes every number NaN, as an overflow would."""
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("poisoned"), dirs_exist_ok=True)
    weights = load_file(model_folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(weights, folder / "model.safetensors")
    return folder


def wait_until_gone(process):
    """An orphan stays a zombie where nothing reaps it, and holds no memory then."""
    for _ in range(600):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            process.wait(0.1)
        except psutil.TimeoutExpired:
            continue
        except psutil.NoSuchProcess:
            pass
        return True
    return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_a_script_needs_no_main_guard_and_leaves_no_child(model_folder, tmp_path, ending):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, script, model_folder],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        try:
            assert parent.stdout.readline() == "3 False\n"
            (engine,) = psutil.Process(parent.pid).children()
        finally:
            parent.send_signal(ending)
        assert wait_until_gone(engine)
        assert "The engine failed" not in parent.stderr.read()


def test_a_request_with_nan_logits_fails_alone_and_close_ends_the_process(poisoned):
    (shared,) = random_prompts(40)
    params = SamplingParams(temperature=0, max_tokens=4, logit_bias={POISON: -100})
    with LLM(poisoned, dtype="float32", **SMALL_ENGINE) as llm:
        healthy = {"prompt_token_ids": shared, "cache_salt": "apart"}
        (expected,) = llm.generate(healthy, params)
        bad, beside = llm.generate([[*shared, POISON], healthy], params)
        (after,) = llm.generate(shared, params)  # it would share the failed request's pages
        assert [answer.finish_reason for answer in bad.outputs] == ["error"]
        assert beside.outputs == after.outputs == expected.outputs
        assert expected.outputs[0].finish_reason == "length"
        pid = llm._dispatcher.engine.replicas[0].engine.pid
    assert not psutil.pid_exists(pid)
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        llm.generate(shared)


def test_streams_fail_clearly_for_nan_and_for_a_killed_engine(poisoned):
    async def main():
        async with AsyncLLM(poisoned, **SMALL_ENGINE) as llm:
            with pytest.raises(EngineError, match="not numbers"):
                await anext(llm.generate([POISON], SamplingParams(n=2)))
            params = SamplingParams(max_tokens=None, n=500, logit_bias={POISON: -100, 2: -100})
            stream = llm.generate([5], params)
            await anext(stream)
            os.kill(llm._streams.dispatcher.engine.replicas[0].engine.pid, signal.SIGKILL)
            for request in (stream, llm.generate([5])):
                with pytest.raises(EngineError, match=r"signal.*memory"):
                    async for _ in request:
                        pass

    asyncio.run(main())


def test_a_benchmark_needs_only_a_config_and_a_killed_engine_fails_it(model_folder, tmp_path):
    shutil.copy(model_folder / "config.json", tmp_path)
    settings = {"max_model_len": 128, "gpu_memory_utilization": 0.92, "quantization": None}
    llm = LLM(
        str(tmp_path), load_format="dummy", skip_tokenizer_init=True, **SMALL_ENGINE | settings
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts(2, 100)]
    params = [
        SamplingParams(temperature=0.6, max_tokens=n, ignore_eos=True, detokenize=False)
        for n in (9, 1)
    ]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [9, 1]
    assert llm.generate([5])[0].outputs[0].text == ""

    os.kill(llm._dispatcher.engine.replicas[0].engine.pid, signal.SIGKILL)
    with pytest.raises(EngineError, match="signal"):
        llm.generate(prompts, params)


def test_dropping_the_model_ends_the_process_while_its_loop_runs_on(model_folder):
    async def main():
        llm = AsyncLLM(model_folder, **SMALL_ENGINE)
        async for _ in llm.generate("the"):
            pid = llm._streams.dispatcher.engine.replicas[0].engine.pid
        del llm
        gc.collect()
        assert not psutil.pid_exists(pid)

    asyncio.run(main())


def test_a_failed_start_gives_one_message_and_leaves_no_process(model_folder, tmp_path, capfd):
    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", architectures=["GPT2LMHeadModel"])
    before = set(psutil.Process().children())
    for folder, says in [(tmp_path, "GPT2LMHeadModel"), (tmp_path / "typo", "does not exist")]:
        with pytest.raises(StartupError, match=says):
            LLM(folder, **SMALL_ENGINE)
    assert set(psutil.Process().children()) <= before
    assert "Traceback" not in capfd.readouterr().err
