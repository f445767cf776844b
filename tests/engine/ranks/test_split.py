"""Split models in real processes, against transformers. One set of workers loads them all."""

import re
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from queue import SimpleQueue

import psutil
import pytest

from headrace.config.engine import EngineConfig
from headrace.config.transfer import SECRET
from headrace.engine.core import Engine
from headrace.engine.ranks import executor
from headrace.engine.ranks.crew import WORKER, Crew, start_locally
from headrace.errors import EngineError
from headrace.frontend.tokenizer import Tokenizer
from headrace.models.files import METADATA, TOKENIZER, fetch
from headrace.models.gguf.source import fetch_model
from headrace.protocol.messages import Vocabulary
from headrace.protocol.request import Constraint, Request, Sampling
from tests.checkpoints import SMALL_ENGINE, VOCAB, random_prompts, write_checkpoint, write_tokenizer
from tests.engine.transfer.test_peers import consumer, producing
from tests.matching import Reference, assert_matches, run, start_engine
from tests.models.adapter import tiny
from tests.models.heads import test_drafts as heads
from tests.models.lora.mixing import adapter_in, run_mixed
from tests.models.test_mixtures import FAMILIES
from tests.quant.loading import FIXTURES, write_unpacked
from tests.runner.test_lora import write_adapter

GGUF = Path(__file__).parents[2] / "models" / "gguf" / "fixtures"
ON_CPU = {"device": "cpu", "dtype": "float32"}
PROMPTS = random_prompts(1, 100, 7, 32, 17, 3)  # more than the slots, and one longer than a step


@pytest.fixture(scope="module")
def crew():
    crew = start_locally(EngineConfig(model="", device="cpu", tensor_parallel_size=4))
    yield crew
    crew.close()


@pytest.fixture
def split(crew, monkeypatch):
    def some(config):
        return Crew(crew.workers[: config.tensor_parallel_size * config.pipeline_parallel_size])

    monkeypatch.setattr(executor, "start_locally", some)

    def start(folder, width=1, stages=1, **settings):
        sizes = {"tensor_parallel_size": width, "pipeline_parallel_size": stages}
        return start_engine(folder, **ON_CPU | sizes | settings)

    return start


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its vocabulary does not divide, and its first layer alone has no window."""
    fields = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    fields |= {"num_hidden_layers": 4, "vocab_size": VOCAB + 1, "tie_word_embeddings": True}
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("dense"), "qwen2", **fields))


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [(None, {"tensor_parallel_size": 2}), ("qwen3_next", {"pipeline_parallel_size": 2})],
)
def test_split_engines_hand_pages_over_and_keep_them_in_host_memory(
    crew, dense, tmp_path, monkeypatch, model_type, sizes
):
    halves = iter([crew.workers[:2], crew.workers[2:]])
    monkeypatch.setattr(executor, "start_locally", lambda config: Crew(next(halves)))
    monkeypatch.setenv(SECRET, "sixteen letters!")
    folder, reference, asked = dense, Reference(dense), random_prompts(100, 40)
    if model_type:
        tiny.save(original := tiny.miniature(model_type, max_position_embeddings=256), tmp_path)
        folder, reference = tmp_path, tiny.Original(type(original), tmp_path)
        asked = tiny.prompts(100, 40)
    with producing(folder, **ON_CPU | sizes) as (producer, address):
        engine = consumer(folder, address, kv_offloading_size=0.05, **ON_CPU | sizes)
        for _ in range(2):
            for answer in run(engine, asked, 3, logprobs=3):
                assert_matches(answer, reference)
                assert answer.cached_tokens == (len(answer.prompt) - 1) // 16 * 16
            for pool in (engine.scheduler._cache.pool, engine.scheduler._cache.states):
                pool.release(sorted(pool.take(pool.available), reverse=True))  # to land elsewhere
        assert producer.load.prefix_queries == 140  # the second time, it was not asked
    assert engine.load.traffic.failures == 0


def assert_serves(engine, reference, prompts=PROMPTS):
    """Once with every prompt token scored, then again from the prefix cache."""
    answers = run(engine, prompts, 6, logprobs=3, prompt_logprobs=3)
    again = run(engine, prompts, 6, logprobs=3)
    for answer in answers + again:
        assert_matches(answer, reference)
    assert again[1].cached_tokens > 0


def test_every_rank_makes_and_accepts_the_same_drafts(split, dense):
    engine = split(dense, 2, speculative_config={"model": str(dense), "self_tuning": False})
    assert_serves(engine, Reference(dense), PROMPTS[:3])
    assert sum(engine.load.acceptance.accepted) > 0


@pytest.mark.parametrize(("width", "stages"), [(4, 1), (1, 3), (2, 2)])
def test_a_dense_model_matches(split, dense, width, stages):
    assert_serves(split(dense, width, stages, async_scheduling=stages != 3), Reference(dense))


@pytest.mark.parametrize(
    ("family", "stages", "whole"), [("qwen2_moe", 1, False), ("deepseek_v3", 2, True)]
)
def test_a_model_with_experts_matches(split, tmp_path, family, stages, whole):
    write_checkpoint(tmp_path, family, **FAMILIES[family])
    assert_serves(split(tmp_path, 2, stages, enable_expert_parallel=whole), Reference(tmp_path))


@pytest.mark.parametrize("name", ["ct-w4a16-experts"])
def test_quantized_experts_match(split, tmp_path, name):
    engine = split(FIXTURES / name, 2, enable_expert_parallel=True)
    (answer,) = run(engine, [list(range(3, 20))], 6, logprobs=3)
    assert_matches(answer, Reference(write_unpacked(FIXTURES / name, tmp_path)))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3_text", {"width": 2}),  # fused attention, a plain MLP, a scaled and tied embedding
        ("phi3", {"width": 2}),  # joined projections, in fused blocks
        ("gpt_oss", {"width": 2}),  # sinks, and experts whose gates alternate and have biases
        ("qwen3_next", {"width": 2, "enable_expert_parallel": True}),
        ("qwen3_next", {"stages": 2}),  # only the last stage has pages
    ],
)
def test_a_rewired_model_matches(split, tmp_path, model_type, settings):
    original = tiny.miniature(model_type)
    engine = split(tiny.save(original, tmp_path), **tiny.CRAMPED | settings)
    tiny.assert_engine_matches(engine, tiny.Original(type(original), tmp_path))


@pytest.mark.parametrize(("name", "whole"), [("awq", False), ("gpt-oss", True)])
def test_a_quantized_rewired_model_matches(split, tmp_path, name, whole):
    engine = split(FIXTURES / name, 2, model_impl="transformers", enable_expert_parallel=whole)
    (answer,) = run(engine, [list(range(3, 20))], 6, logprobs=3)
    assert_matches(answer, Reference(write_unpacked(FIXTURES / name, tmp_path)))


@pytest.mark.parametrize(
    ("family", "model_impl", "settings"),
    [
        ("qwen3_moe", "native", {"width": 2, "stages": 2}),
        ("qwen3_moe", "transformers", {"width": 2}),
        ("qwen3_moe", "transformers", {"width": 2, "enable_expert_parallel": True}),
        ("phi3", "transformers", {"width": 2}),
    ],
)
def test_each_rank_adds_its_part_of_an_adapter(split, tmp_path, family, model_impl, settings):
    fields = FAMILIES.get(family, {"pad_token_id": 0, "partial_rotary_factor": 0.5})
    base = write_checkpoint(tmp_path / "base", family, **fields)
    tuned = write_adapter(base, tmp_path / "tuned", 4)
    engine = split(base, enable_lora=True, model_impl=model_impl, **settings)
    work = zip(random_prompts(70, 3), [adapter_in(tuned / "lora"), None], strict=True)
    for answer, folder in zip(run_mixed(engine, work), [tuned, base], strict=True):
        assert_matches(answer, Reference(folder))


@pytest.mark.parametrize(
    ("name", "model_impl"), [("eagle3 specforge", "transformers"), ("mtp deepseek_v3", "native")]
)
def test_a_head_drafts_as_on_one_device(split, tmp_path, name, model_impl):
    heads.make_target("llama").save_pretrained(tmp_path / "llama")
    target, config = heads.prepare(name, tmp_path / "llama", tmp_path)
    settings = ON_CPU | heads.CRAMPED | {"speculative_config": config, "model_impl": model_impl}
    two, one = split(target, 2, **settings), start_engine(target, **settings)
    sampling = Sampling(temperature=4, seed=3)  # so hot that a random head is often right
    found, expected = (run(each, heads.PROMPTS, 12, sampling=sampling) for each in (two, one))
    assert found == expected
    assert two.load.acceptance == one.load.acceptance and any(one.load.acceptance.accepted)


@pytest.mark.hub
def test_smollm2_matches_on_three_ranks(split):
    names = [*METADATA, *TOKENIZER, "model.safetensors"]
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", names)
    prompts = map(Tokenizer(folder).encode, ["The capital of France is", "def fibonacci(n):\n"])
    reference = Reference(folder)
    for answer in run(split(folder, 3), prompts, 6, logprobs=5, prompt_logprobs=5):
        assert_matches(answer, reference)


def test_a_cramped_pipeline_draws_the_tokens_of_one_device(split, dense):
    """Its stages differ in what a page costs them, and must agree on how many there are."""
    sampling = Sampling(temperature=1, top_k=50, seed=7, repetition_penalty=1.3)
    prompts, alone = random_prompts(20, 30, 9, 25), start_engine(dense, **ON_CPU)
    engine = split(dense, 1, 3, kv_cache_memory_bytes=8 * 16 * 2 * 512)
    assert engine.capacity.num_pages == 8  # of two layers, in the first stage
    found, expected = (run(each, prompts, 30, sampling=sampling) for each in (engine, alone))
    assert found == expected
    assert engine.load.preemptions


def test_every_stage_has_a_step_of_its_own(split, dense):
    engine, in_flight = split(dense, 1, 4), []
    for number, prompt in enumerate(random_prompts(3, 3, 3, 3)):
        engine.add(Request(number, prompt, 8))
    launch = engine._runner.launch

    def note(plan):
        in_flight.append((len(engine._in_flight), len(plan.slots)))
        return launch(plan)

    engine._runner.launch = note
    while not engine.idle:
        engine.step()
    assert in_flight[4:] == [(3, 1)] * 25


@pytest.mark.parametrize(("stages", "drafts"), [(2, False), (1, True)])
def test_every_rank_follows_a_grammar_and_outlives_its_process(split, dense, stages, drafts):
    def answers(fatal):
        tokens, errors = {0: [], 1: [], 2: []}, {}
        for number, prompt in enumerate(random_prompts(5, 9, 4)):
            constraint = Constraint("start: /[ab]{12}/") if number else None
            engine.add(Request(number, prompt, 8, constraint=constraint))
        while not engine.idle:
            for update in engine.step():
                tokens[update.id] += update.tokens
                errors |= {update.id: update.error} if update.error else {}
            if fatal and (tokens[1] or tokens[2]):
                for process in engine._constraints.pool.processes:
                    process.child.process.kill()
                    process.child.process.wait()
        assert engine.load.pages_in_use == 0
        return tokens, errors

    drafter = {"speculative_config": {"model": str(dense), "self_tuning": False}} if drafts else {}
    engine, tokenizer = split(dense, 2, stages, **drafter), Tokenizer(dense)
    engine.learn(Vocabulary((dense / "tokenizer.json").read_bytes(), VOCAB, [2]))
    (cut_short, errors), (found, none) = answers(fatal=True), answers(fatal=False)
    allowed = {*tokenizer.encode("a"), *tokenizer.encode("b")}
    assert {*found[1], *found[2]} <= allowed and not {*found[0]} <= allowed
    assert [len(tokens) for tokens in found.values()] == [8, 8, 8] and not none
    assert errors.keys() == {1, 2} and all("process has stopped" in e for e in errors.values())
    assert cut_short[0] == found[0]
    assert all(tokens == found[number][: len(tokens)] for number, tokens in cut_short.items())


def test_a_rank_that_lacks_the_front_ends_folder_finds_the_model_itself(split, tmp_path):
    """As on another machine. A GGUF file's folder is one that the front end has made."""
    config = EngineConfig(model=str(GGUF / "mixtral.gguf"), **SMALL_ENGINE | ON_CPU)
    alone = Engine(config, fetch_model(config, METADATA))
    two = Engine(
        replace(config, tensor_parallel_size=2, enable_expert_parallel=True), tmp_path / "x"
    )
    found, expected = (run(each, [list(range(3, 20))], 6) for each in (two, alone))
    assert found == expected


def test_a_step_that_never_ends_is_given_up(split, dense, monkeypatch):
    engine = split(dense, 2)
    monkeypatch.setattr(executor, "PATIENCE", timedelta(milliseconds=10))
    monkeypatch.setattr(engine._runner, "_tell", lambda order: None)  # so that none answers
    with pytest.raises(EngineError, match="A rank may have hung"):
        run(engine, PROMPTS[:1], 2)


def test_a_dead_rank_fails_the_step_and_ends_the_others(crew, dense, monkeypatch):
    """It uses the workers up, so it comes last."""
    monkeypatch.setattr(executor, "start_locally", lambda _: crew)
    alarms, config = (
        SimpleQueue(),
        ON_CPU | {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    )
    engine = Engine(EngineConfig(model=str(dense), **SMALL_ENGINE | config), dense, alarms.put)
    workers = [p for p in psutil.Process().children() if WORKER in p.cmdline()]
    assert len(workers) == 4
    for worker in workers:  # and not "::ffff:127.0.0.1", which torch asks the name server about
        assert {each.laddr.ip for each in worker.net_connections()} == {"127.0.0.1"}
    workers[1].suspend()  # so that the others are waiting for it, inside a collective
    engine.add(Request(0, PROMPTS[1], 50))
    engine.step()
    workers[1].kill()
    cause = r"rank \d was ended by a signal \(Killed\)"  # and not what that did to the others
    assert re.search(cause, alarms.get(timeout=60).message)
    for _ in range(2):
        with pytest.raises(EngineError, match=cause):
            engine.step()
    assert not any(worker.is_running() for worker in workers)
