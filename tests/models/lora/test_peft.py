"""Adapters that peft saved give peft's logits, in batches that mix them with the base."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.errors import StartupError
from headrace.layers.build import Build
from headrace.layers.lora import Bank
from headrace.models.checkpoint import Checkpoint
from headrace.models.decoder import Decoder
from headrace.models.families import read_spec
from headrace.models.lora.image import read_image
from headrace.ops.contracts import Ops
from headrace.platforms.cpu.platform import CpuPlatform
from tests.checkpoints import VOCAB, edit_json, random_prompts, write_checkpoint
from tests.layers.test_sharding import CPU, PROMPT, logits_of, shards
from tests.matching import TOLERANCE, Reference, assert_matches, logit_errors, start_engine
from tests.models.lora.adapters import SEVEN, Tuned
from tests.models.lora.mixing import adapter_in, run_mixed

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 24, "dtype": "float32"}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    root = tmp_path_factory.mktemp("dense")
    base = write_checkpoint(root / "base", attention_bias=True)
    patterns = {"rank_pattern": {"1.mlp.up_proj": 20}, "alpha_pattern": {r"^model\..*\.v_proj": 3}}
    return base, [
        Tuned(base, root / "seven", 1, target_modules=SEVEN, r=16, lora_alpha=16),
        Tuned(base, root / "some", 2, target_modules=["q_proj", "v_proj"], r=3, use_rslora=True),
        Tuned(base, root / "patterns", 3, target_modules="all-linear", r=4, **patterns),
    ]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """An expert's gate and up projections together are square, so their layout must be known."""
    root = tmp_path_factory.mktemp("mixture")
    base = write_checkpoint(root / "base", "qwen3_moe", **MIXTURE)
    both = {"target_parameters": STACKS, "rank_pattern": {"experts.gate_up_proj": 6}}
    return base, [
        Tuned(base, root / "both", 1, target_modules=["k_proj"], r=4, **both),
        Tuned(base, root / "down", 2, target_modules=[], target_parameters=STACKS[1:], r=2),
    ]


@pytest.fixture(scope="module")
def engine(dense):
    return start_engine(dense[0], **LORA, max_num_batched_tokens=32, async_scheduling=True)


def assert_mixed_batch_matches(engine, base, tuned, folders=None):
    """Prompts are cut into chunks, and all start alike, so that a wrong prefix hit would show."""
    adapters = [None, *map(adapter_in, folders or [each.folder for each in tuned])]
    references = [Reference(base), *tuned]
    (start,), ends = random_prompts(18), random_prompts(*[1, 21, 9, 4][: len(adapters)], seed=1)
    work = [(start + end, adapter) for end, adapter in zip(ends, adapters, strict=True)]
    scored, again = run_mixed(engine, work, prompt_logprobs=3), run_mixed(engine, work)
    for answer, reference in zip(scored + again, references * 2, strict=True):
        assert_matches(answer, reference)
    assert all(answer.cached_tokens >= 16 for answer in again)
    for answer in scored[1:]:
        with pytest.raises(AssertionError):
            assert_matches(answer, references[0])


def test_more_adapters_than_places(engine, dense):
    assert_mixed_batch_matches(engine, *dense)


def test_the_host_keeps_the_most_recently_used(dense, monkeypatch):
    reads, adapters = [], [adapter_in(tuned.folder) for tuned in dense[1]]

    def counted(adapter, *rest):
        reads.append(adapters.index(adapter))
        return read_image(adapter, *rest)

    monkeypatch.setattr("headrace.runner.lora.read_image", counted)
    engine = start_engine(dense[0], **LORA | {"max_loras": 1, "max_cpu_loras": 2})
    for number in (0, 1, 0, 2, 0, 1):
        assert_matches(*run_mixed(engine, [([5, 6], adapters[number])], 1), dense[1][number])
    assert reads == [0, 1, 2, 1]


def test_a_rewired_model(dense):
    assert_mixed_batch_matches(start_engine(dense[0], **LORA, model_impl="transformers"), *dense)


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_stacked_experts(mixture, impl):
    assert_mixed_batch_matches(start_engine(mixture[0], **LORA, model_impl=impl), *mixture)


def test_experts_as_older_releases_saved_them(mixture, tmp_path):
    """One module for each expert's projection, and stacks whose factors are the other way round."""
    base, (tuned, _) = mixture
    by_module, swapped = {}, {}
    tensors = load_file(tuned.folder / "adapter_model.safetensors")
    for name in (name.removesuffix("A.weight") for name in tensors if name.endswith("A.weight")):
        a, b = tensors[f"{name}A.weight"], tensors[f"{name}B.weight"]
        if ".experts." not in name:
            for into in (by_module, swapped):
                into |= {f"{name}A.weight": a, f"{name}B.weight": b}
            continue
        a, b = a.unflatten(0, (4, -1)), b.unflatten(1, (-1, 4)).permute(2, 0, 1)
        swapped[f"{name}A.weight"] = b.mT.flatten(0, 1)
        swapped[f"{name}B.weight"] = a.permute(2, 1, 0).flatten(1)
        names = ["gate_proj", "up_proj"] if "base_layer" in name else ["down_proj"]
        for expert in range(4):
            for each, rows in zip(names, b[expert].chunk(len(names)), strict=True):
                module = f"{name.partition('.experts.')[0]}.experts.{expert}.{each}"
                by_module |= {f"{module}.lora_A.weight": a[expert], f"{module}.lora_B.weight": rows}
    patterns = {"by_module": {"gate_proj|up_proj": 6}, "swapped": {"gate_up_proj": 6}}
    for name, saved in (("by_module", by_module), ("swapped", swapped)):
        folder = shutil.copytree(tuned.folder, tmp_path / name)
        saved = {key: value.contiguous().clone() for key, value in saved.items()}
        save_file(saved, folder / "adapter_model.safetensors")
        edit_json(
            folder / "adapter_config.json", rank_pattern=patterns[name], peft_version="0.18.1"
        )
    folders = [tmp_path / name for name in patterns]
    assert_mixed_batch_matches(start_engine(base, **LORA), base, [tuned] * 2, folders)


HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
    **{f"linear_{kind}_head_dim": 16 for kind in ("key", "value")},
}
FAMILIES = {
    # Transposed stacks whose gate and up rows alternate, with biases and clamps.
    "gpt_oss": (
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
        {"target_modules": ["q_proj", "o_proj"], "target_parameters": STACKS},
    ),
    # Heads that are reordered and gated, and a recurrent mixer.
    "qwen3_5_text": (
        HYBRID,
        {"target_modules": "all-linear"},
    ),
    # The same, with a mixer whose rows are reordered, and a shared expert.
    "qwen3_next": (
        HYBRID | MIXTURE | {"shared_expert_intermediate_size": 48},
        {
            "target_modules": r".*(in_proj_\w+|out_proj|q_proj|shared_expert\.\w+_proj)",
            "use_rslora": True,
        },
    ),
    # Latent attention, which is native.
    "deepseek_v3": (
        {"q_lora_rank": 24, "kv_lora_rank": 32, "num_key_value_heads": 4},
        {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]},
    ),
    "gpt2": ({}, {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(tmp_path, family):
    fields, config = FAMILIES[family]
    base = write_checkpoint(tmp_path / "base", family, **fields)
    tuned = Tuned(base, tmp_path / "tuned", r=4, **config)
    assert_mixed_batch_matches(start_engine(base, **LORA), base, [tuned])


def test_bfloat16_is_as_near_as_peft(dense):
    base, (tuned, *_) = dense
    engine = start_engine(base, **LORA | {"dtype": "bfloat16"}, max_logprobs=VOCAB)
    work = [(prompt, adapter_in(tuned.folder)) for prompt in random_prompts(30, 17)]
    answers = run_mixed(engine, work, logprobs=VOCAB, prompt_logprobs=VOCAB)
    narrow = Reference(base, "bfloat16")
    narrow.model = type(tuned.model).from_pretrained(narrow.model, tuned.folder)
    ours, theirs = logit_errors(answers, tuned, narrow)
    assert ours <= 1.5 * theirs


def test_a_quantized_base(mixture):
    """The adapter moves the logits far more than rounding to 8 bits does."""
    base, (tuned, _) = mixture
    engine = start_engine(base, **LORA, quantization="int8", max_logprobs=VOCAB)
    work = [(prompt, adapter_in(tuned.folder)) for prompt in random_prompts(30)]
    answers = run_mixed(engine, work, logprobs=VOCAB, prompt_logprobs=VOCAB)
    ours, without = logit_errors(answers, tuned, Reference(base))
    assert ours < without / 5


@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_the_sum_over_ranks_is_the_whole(request, kind):
    base, (tuned, *_) = request.getfixturevalue(kind)
    spec = read_spec(json.loads((base / "config.json").read_text()), {})

    def run(shard):
        source = Checkpoint([base / "model.safetensors"], torch.float32, CPU, False)
        model = Decoder(Build(Ops(), source, CPU, shard, lora=(bank := Bank(Ops()))), spec, 64)
        bank.allocate(1, 16, torch.float32, CPU)
        image = read_image(
            adapter_in(tuned.folder), bank, 16, lambda size, dtype: torch.empty(size, dtype=dtype)
        )
        bank.pool[0, : len(image.factors)], bank.table[0] = image
        with bank.adapting(torch.zeros(len(PROMPT), dtype=torch.int32)):
            return logits_of(model)

    with ThreadPoolExecutor(4) as threads:
        for logits in threads.map(run, shards(4)):
            torch.testing.assert_close(logits, tuned.logits(PROMPT), rtol=0, atol=TOLERANCE)


def test_drafts_are_verified_under_the_adapter(dense):
    base = dense[0]
    drafts = {"method": "draft_model", "model": str(base), "num_speculative_tokens": 3}
    assert_mixed_batch_matches(start_engine(base, **LORA, speculative_config=drafts), *dense)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dense", {}),
        ("dense", {"model_impl": "transformers"}),
        ("mixture", {"quantization": "int8"}),
    ],
    ids=["native", "rewired", "quantized experts"],
)
def test_deterministic_answers_do_not_follow_their_neighbours_adapters(request, kind, settings):
    base, tuned = request.getfixturevalue(kind)
    fixed = {"deterministic": True, "enable_prefix_caching": False, "device": "cpu"}
    engine = start_engine(base, **LORA | fixed | settings | {"dtype": "bfloat16"})
    adapters = [None, *(adapter_in(each.folder) for each in tuned[:2])]
    work = [*zip(random_prompts(21, 70, 6), adapters, strict=True)]
    alone = [run_mixed(engine, [each], prompt_logprobs=1)[0] for each in work]
    assert run_mixed(engine, work[::-1], prompt_logprobs=1) == alone[::-1]


def test_one_replay_serves_every_adapter(dense):
    base, tuned = dense
    engine = start_engine(base, **LORA, device="cpu")
    for each in tuned:
        assert_matches(*run_mixed(engine, [([5, 6], adapter_in(each.folder))]), each)
    forward = engine._runner._forward
    assert len(forward._adapted.replays) == 1 and not forward._recordings.replays


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_adapters_and_drafts_survive_preemption_and_the_host_tier(dense, method):
    """Answers fill the context, and the pool holds little more than one of them."""
    base, tuned = dense
    own = {"prompt_lookup_min": 1} if method == "ngram" else {"model": str(base)}
    page_bytes = (16 << 10) * (1 if method == "ngram" else 2)
    engine = start_engine(
        base, **LORA, speculative_config={"method": method, "self_tuning": False, **own},
        max_model_len=64, kv_cache_memory_bytes=5 * page_bytes, kv_offloading_size=0.001,
        async_scheduling=True,
    )  # fmt: skip
    tuned = [tuned[0], *tuned]  # two with one adapter start together, however slow a read is
    adapters = [*(adapter_in(each.folder) for each in tuned), None]
    work = [([5, 6, 7 + number] * 8, adapter) for number, adapter in enumerate(adapters)]
    answers = run_mixed(engine, work, 40)
    for answer, reference in zip(answers, [*tuned, Reference(base)], strict=True):
        assert len(answer.tokens) == 40
        assert_matches(answer, reference)
    load = engine.load
    assert load.preemptions and load.traffic.tokens and load.acceptance.drafts
    assert not load.pages_in_use


def test_padded_graphs(dense, monkeypatch):
    """The CPU stands in for a device that records them, and runs each one afresh."""
    monkeypatch.setattr(CpuPlatform, "records_graphs", True)
    assert_mixed_batch_matches(start_engine(dense[0], **LORA, kernels="portable"), *dense)


def test_a_split_model(mixture):
    """Two processes, each of which holds half of the experts whole."""
    split = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "device": "cpu"}
    engine = start_engine(mixture[0], **LORA | split)
    try:
        assert_mixed_batch_matches(engine, *mixture)
    finally:
        engine._runner.close()


def test_the_prefix_cache_goes_by_content(engine, dense, tmp_path):
    first, second, _ = dense[1]
    (prompt,), folder = random_prompts(40, seed=7), tmp_path / "copy"
    run_mixed(engine, [(prompt, adapter_in(first.folder))])
    for tuned, cached in ((first, 32), (second, 0)):
        shutil.copytree(tuned.folder, folder, dirs_exist_ok=True)
        (answer,) = run_mixed(engine, [(prompt, adapter_in(folder))])
        assert answer.cached_tokens == cached
        assert_matches(answer, tuned)


def test_a_request_whose_files_went_bad_fails_alone(engine, dense, tmp_path):
    base, (tuned, *_) = dense
    folder, (prompt,) = shutil.copytree(tuned.folder, tmp_path / "copy"), random_prompts(20, seed=8)
    edit_json(folder / "adapter_config.json", revision="new to the engine")
    adapter, weights = adapter_in(folder), folder / "adapter_model.safetensors"
    tensors, whole = load_file(weights), weights.read_bytes()
    save_file({name: tensor * torch.inf for name, tensor in tensors.items()}, weights)
    work = [(prompt, adapter), (prompt, adapter_in(folder)), (prompt, None)]
    changed, infinite, plain = run_mixed(engine, work)
    assert "have changed" in changed.finish and "not all finite" in infinite.finish
    assert_matches(plain, Reference(base))
    weights.write_bytes(whole)
    assert_matches(*run_mixed(engine, [(prompt, adapter)]), tuned)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_cpu_loras": 1}, "max_cpu_loras must be at least max_loras"),
        ({"lora_target_modules": ("q_proj", "lm_head")}, "holds lm_head"),
        ({"runner": "pooling"}, "pooling"),
    ],
)
def test_settings_that_cannot_be_honoured(dense, settings, cause):
    with pytest.raises(StartupError, match=cause):
        start_engine(dense[0], **LORA | settings)
