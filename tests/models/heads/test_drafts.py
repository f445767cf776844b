"""Every draft that the engine makes is the one that the head's authors' code makes (record.py)."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from headrace.errors import StartupError
from headrace.models.adapter import load
from headrace.models.heads.target import Vocabulary
from headrace.platforms.cpu.platform import CpuPlatform
from headrace.protocol.request import Sampling
from headrace.runner import runner
from headrace.runner.memory import plan_capacity
from headrace.runner.speculation.heads import BlockDrafter, ChainDrafter
from tests.checkpoints import edit_json
from tests.matching import TOLERANCE, run, start_engine
from tests.models.heads.tiny import ANSWER, DRAFTS, PROMPTS, RECORD, make_target, write_head
from tests.models.vision import tiny as vision

CASES = json.loads(RECORD.read_text())
# Prompts are cut into chunks, share steps, and cannot all be held at once.
CRAMPED = {"dtype": "float32", "block_size": 4, "max_model_len": 40, "max_num_batched_tokens": 10}
PAGES = 9
VARIANTS = [(name, "native") for name in CASES] + [
    ("eagle", "padded"),
    ("eagle3 speculators", "padded"),
    ("dflash z-lab", "padded"),
    ("eagle3 specforge", "rewired"),
    *(
        pytest.param(name, "gpu", marks=pytest.mark.gpu)
        for name in ("eagle3 specforge", "dflash z-lab", "mtp deepseek_v3", "mtp qwen3_5")
    ),
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    make_target("llama").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def prepare(name, llama, folder):
    """The target's folder, and the speculative_config."""
    case = CASES[name]
    config = {"method": case["method"], "num_speculative_tokens": DRAFTS, "self_tuning": False}
    if case["method"] != "mtp":
        return llama, config | {"model": str(write_head(folder, case))}
    make_target(case["target"]).save_pretrained(folder)
    return write_head(folder, case), config


def few_pages(*arguments):
    capacity = plan_capacity(*arguments)
    return replace(capacity, num_pages=min(capacity.num_pages, PAGES + 4 * len(capacity.groups)))


class Judge:
    """Compares each draft with the record, and then corrects a varying part of it.

    A random head is never right, and the engine must be seen after accepted drafts too.
    """

    def __init__(self, case, monkeypatch):
        self.case, self.peaks, self.judged = case, [], 0
        kind, logits = (
            BlockDrafter if case["method"] == "dflash" else ChainDrafter,
            Vocabulary.logits,
        )
        propose = kind.propose

        def noting(vocabulary, hidden):
            self.peaks.append((result := logits(vocabulary, hidden)).amax(-1))
            return result

        def judged(drafter, slots, count):
            self.peaks.clear()
            propose(drafter, slots, count)
            peaks = torch.cat(self.peaks)
            peaks = peaks.view(-1, count) if kind is BlockDrafter else peaks.view(count, -1).T
            for slot, row in zip(slots, peaks.tolist(), strict=True):
                self.judge(drafter._stage.tables[0], slot, row)

        monkeypatch.setattr(Vocabulary, "logits", noting)
        monkeypatch.setattr(kind, "propose", judged)

    def judge(self, table, slot, peaks):
        start, length, count = int(table.prompt_lens[slot]), int(table.lengths[slot]), len(peaks)
        prompt, done = [len(each) for each in PROMPTS].index(start), length - start
        if done >= ANSWER:  # a step that was queued before the request was seen to end
            return
        expected, draft = self.case["drafts"][prompt][done - 1], table.tokens[slot, length:]
        assert draft[:count].tolist() == expected[:count]
        assert peaks == pytest.approx(expected[DRAFTS:][:count], abs=TOLERANCE)
        self.judged += 1
        right = self.case["answers"][prompt][done:][: self.judged % (count + 1)]
        draft[: len(right)] = draft.new_tensor(right)


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_drafts_are_the_authors_and_answers_are_the_targets(
    name, variant, llama, tmp_path, monkeypatch
):
    target, config = prepare(name, llama, tmp_path)
    monkeypatch.setattr(load, "recorded_route", lambda definition: "packed")
    monkeypatch.setattr(CpuPlatform, "records_graphs", variant == "padded")
    monkeypatch.setattr(runner, "plan_capacity", few_pages)
    engine = start_engine(
        target,
        speculative_config=config,
        model_impl="transformers" if variant == "rewired" else "auto",
        async_scheduling=variant != "native",
        **CRAMPED
        | ({"device": "gpu", "block_size": 16} if variant == "gpu" else {"device": "cpu"}),
    )
    judge = Judge(CASES[name], monkeypatch)
    for _ in range(2):
        answers = run(engine, PROMPTS, ANSWER)
        assert [answer.tokens for answer in answers] == CASES[name]["answers"]
    acceptance = engine.load.acceptance
    assert judge.judged >= 15 and all(acceptance.accepted[:DRAFTS])
    assert variant == "gpu" or engine.load.preemptions > 0
    assert run(engine, PROMPTS[:1], 4)[0].tokens == CASES[name]["answers"][0][:4]
    (again,) = run(engine, PROMPTS[:1], ANSWER)
    assert again.cached_tokens >= 16 and again.tokens == CASES[name]["answers"][0]


@pytest.mark.parametrize("name", ["eagle3 specforge", "dflash speculators"])
def test_sampled_answers_are_those_of_plain_steps(name, llama, tmp_path):
    _, config = prepare(name, llama, tmp_path)
    plain, drafted = (
        start_engine(llama, **CRAMPED),
        start_engine(llama, speculative_config=config, **CRAMPED),
    )
    sampling = Sampling(temperature=4, seed=3)  # so hot that the shared noise decides most draws
    expected = [answer.tokens for answer in run(plain, PROMPTS, 19, sampling=sampling)]
    assert [answer.tokens for answer in run(drafted, PROMPTS, 19, sampling=sampling)] == expected
    assert sum(drafted.load.acceptance.accepted) > 0


@pytest.mark.parametrize(
    ("name", "block_size", "drafts"), [("dflash z-lab", 6, 5), ("dflash speculators", 2, 2)]
)
def test_dflash_drafts_its_whole_block_by_default(name, block_size, drafts, llama, tmp_path):
    """The head of speculators also drafts from its anchor."""
    _, config = prepare(name, llama, tmp_path)
    edit_json(tmp_path / "config.json", block_size=block_size)
    del config["num_speculative_tokens"]
    engine = start_engine(llama, speculative_config=config, **CRAMPED)
    assert run(engine, PROMPTS[:1], ANSWER)[0].tokens == CASES[name]["answers"][0]
    acceptance = engine.load.acceptance
    assert len(acceptance.accepted) == drafts and acceptance.drafted > acceptance.drafts


@pytest.mark.parametrize("name", ["eagle", "eagle3 specforge", "dflash z-lab", "mtp deepseek_v3"])
def test_dummy_weights_need_only_a_config(name, llama, tmp_path):
    target, config = prepare(name, llama, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    settings = CRAMPED | {"load_format": "dummy", "dtype": "bfloat16", "quantization": "int8"}
    engine = start_engine(target, speculative_config=config, **settings)
    assert len(run(engine, PROMPTS[:1], 6)[0].tokens) == 6
    assert engine.load.acceptance.drafted > 0


def test_mtp_is_found_in_a_checkpoint_that_also_takes_images(tmp_path):
    """As Qwen3.5 is published. The head's layer is a copy of one of the model's."""
    vision.write_checkpoint(tmp_path, "qwen3_5")
    stored = load_file(tmp_path / "model.safetensors")
    layer = next(name for name in stored if "self_attn.q_proj" in name).split("self_attn")[0]
    head = {name.replace(layer, "mtp.layers.0."): x for name, x in stored.items() if layer in name}
    hidden = stored["lm_head.weight"].shape[1]
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        head[f"mtp.{norm}.weight"] = torch.zeros(hidden)
    changed(**head, **{"mtp.fc.weight": torch.eye(hidden).repeat(1, 2)})(tmp_path)
    config = {"method": "qwen3_5_mtp", "self_tuning": False}
    engine = start_engine(tmp_path, speculative_config=config, dtype="float32")
    assert len(run(engine, [[20, 21, 22]], 6)[0].tokens) == 6
    assert engine.load.acceptance.drafted > 0


def changed(**tensors):
    def edit(folder):
        stored = load_file(path := folder / "model.safetensors") | tensors
        save_file(
            {name: x.clone() for name, x in stored.items() if x is not None}, path, {"format": "pt"}
        )

    return edit


def says(**entries):
    return lambda folder: edit_json(folder / "config.json", **entries)


def pickled(folder):
    shutil.move(folder / "model.safetensors", folder / "pytorch_model.bin")


TAPS = "eagle_aux_hidden_state_layer_ids"
FAULTS = [
    ("eagle", pickled, "Only safetensors"),
    ("eagle", says(draft_vocab_size=96), "set the method to eagle3"),
    ("eagle", says(hidden_size=128), "width 128, and its target's are 64"),
    ("eagle", says(model_type="llama4_text"), "model_type 'llama4_text'"),
    ("eagle3 specforge", says(vocab_size=400), "vocabulary of 400 tokens"),
    ("eagle3 specforge", says(eagle_config={TAPS: [1, 2, 8]}), r"layers \[1, 2, 8\]"),
    ("eagle3 specforge", says(eagle_config={TAPS: "all"}), f"{TAPS} in config.json"),
    ("eagle3 specforge", says(eagle_config=3), "eagle_config in config.json"),
    ("eagle3 specforge", changed(d2t=None), "no tensor d2t"),
    ("eagle3 specforge", changed(d2t=torch.full((96,), 300)), "d2t does not lead"),
    ("eagle3 speculators", says(speculators_model_type="peagle"), "kind is peagle"),
    ("dflash z-lab", says(block_size=3), "Set that to 2 or less"),
    ("dflash z-lab", says(num_target_layers=36), "model of 36 layers"),
    ("dflash z-lab", says(dflash_config={}), "needs a mask_token_id"),
    ("dflash z-lab", changed(**{"selector.weight": torch.ones(1)}), "holds selector.weight"),
]


@pytest.mark.parametrize(("name", "edit", "cause"), FAULTS, ids=[each[2] for each in FAULTS])
def test_a_head_that_does_not_fit_is_refused_with_the_cause(name, edit, cause, llama, tmp_path):
    _, config = prepare(name, llama, tmp_path)
    edit(tmp_path)
    with pytest.raises(StartupError, match=cause):
        start_engine(llama, speculative_config=config, **CRAMPED)


def test_mtp_is_refused_where_there_is_none(llama, tmp_path):
    make_target("deepseek_v3").save_pretrained(tmp_path)
    for folder, cause in ((llama, "model_type is 'llama'"), (tmp_path, "no tensors under model.")):
        with pytest.raises(StartupError, match=f"The mtp head of .*{cause}"):
            start_engine(folder, speculative_config={"method": "mtp"}, **CRAMPED)


def test_a_head_is_not_taken_for_a_draft_model(llama, tmp_path):
    _, config = prepare("dflash z-lab", llama, tmp_path)
    with pytest.raises(StartupError, match="Set the method of speculative_config to dflash"):
        start_engine(llama, speculative_config=config | {"method": "draft_model"}, **CRAMPED)
