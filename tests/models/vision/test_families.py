"""Each family against transformers, from a prompt and its pictures to logprobs."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from msgspec import structs
from PIL import Image, ImageDraw

from headrace.config.engine import EngineConfig
from headrace.engine.core import Engine
from headrace.frontend.gate import Gate
from headrace.frontend.params import SamplingParams
from headrace.frontend.tokenizer import Tokenizer
from headrace.models.adapter.context import Target
from headrace.models.adapter.trial import Trial
from headrace.models.adapter.waits import first_wait
from headrace.models.files import fetch
from headrace.models.vision import mutual
from headrace.models.vision.encoder import Encoder
from headrace.models.vision.families import FAMILIES
from headrace.platforms.cpu.platform import CpuPlatform
from headrace.protocol.messages import Ready
from tests.checkpoints import SMALL_ENGINE
from tests.matching import Answer, assert_matches, logit_errors
from tests.models.adapter.test_steps import Replaying
from tests.models.lora.adapters import SEVEN, Tuned
from tests.models.lora.mixing import adapter_in
from tests.models.vision.tiny import (
    RECIPES,
    TEXT,
    Seen,
    picture,
    pillow_processor,
    write_checkpoint,
)

# Most images are longer than a step, or than what their prompt has left of one.
CRAMPED = {"max_num_batched_tokens": 18, "max_num_seqs": 3, "block_size": 4, "dtype": "float32"}
WIDE, TALL, OTHER = picture(50, 30), picture(24, 60, 1), picture(50, 30, 2)


class Pipeline:
    """A gate and an engine in this process."""

    def __init__(self, folder: Path, **settings) -> None:
        config = EngineConfig(model=str(folder), **SMALL_ENGINE | CRAMPED | settings)
        self.engine = engine = Engine(config, folder)
        ready = Ready(engine.capacity, engine.vocab_size, takes_images=engine.takes_images)
        self.gate = Gate(config, folder, Tokenizer(folder), ready)
        self.errors = []

    def run(self, prompts, max_tokens=5, logprobs=3, **params) -> list[Answer]:
        """A prompt is a dict, or a text and its pictures."""
        params |= {"max_tokens": max_tokens, "logprobs": logprobs}
        params, answers = SamplingParams(temperature=0, ignore_eos=True, **params), {}
        for prompt in prompts:
            if isinstance(prompt, tuple):
                prompt = {"prompt": prompt[0], "multi_modal_data": {"image": prompt[1]}}
            (request,) = self.gate.check(prompt, params).requests
            answers[request.id] = Answer(request.prompt)
            self.engine.add(request)
        while not self.engine.idle:
            for update in self.engine.step():
                answer = answers[update.id]
                answer.tokens += update.tokens
                answer.scores += update.scores or []
                answer.prompt_scores += update.prompt_scores or []
                answer.cached_tokens += update.cached_tokens
                self.errors += [update.error] * (update.finish == "error")
        return list(answers.values())

    def check(self, reference: Seen, prompts, **params) -> list[Answer]:
        answers = self.run(prompts, **params)
        for (text, images), answer in zip(prompts, answers, strict=True):
            assert answer.prompt == reference.show(text, images)
            assert_matches(answer, reference)
        return answers


@contextmanager
def counting_encodings():
    with patch.object(Encoder, "forward", autospec=True, side_effect=Encoder.forward) as forward:
        yield forward


def prompts_for(name: str):
    mark = RECIPES[name].mark
    return [
        (f"Look\n{mark}and at {mark}\nWhich?", [WIDE, TALL]),
        ("Only text, in a slot beside them", []),
        (f"{mark}{mark}", [TALL, TALL]),
        (f"This one:{mark} what is it?", [WIDE]),
        ("Text in a slot that held an image", []),
    ]


def test_every_family_has_a_checkpoint():
    assert RECIPES.keys() == FAMILIES.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_a_family_matches_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(mutual, "KEY_BLOCK", 7)
    reference = Seen(tmp_path, write_checkpoint(tmp_path, name))
    pipeline, prompts = Pipeline(tmp_path), prompts_for(name)
    pipeline.check(reference, prompts, prompt_logprobs=3)

    # The same tokens stand for another picture, and other text follows a picture seen before.
    text, _ = prompts[3]
    again = [prompts[0], (text, [OTHER]), (text.replace("what", "where"), [WIDE])]
    whole, other, later = pipeline.check(reference, again)
    assert other.prompt == reference.show(*prompts[3])
    assert other.cached_tokens <= other.prompt.index(reference.model.config.image_token_id)
    assert whole.cached_tokens >= len(whole.prompt) - 4
    if name == "qwen3_5":  # its state is saved where prompts part, once they have been seen to
        (later,) = pipeline.check(reference, [(text.replace("what", "why"), [WIDE])])
    assert later.cached_tokens > len(later.prompt) // 2

    # What the memory plan rehearses.
    model, mark = pipeline.engine._runner._model, RECIPES[name].mark
    with torch.inference_mode():
        (largest,) = model.encode([model.largest_media()])
    square = reference.show(mark, [picture(200, 200)])
    assert len(largest) == square.count(reference.model.config.image_token_id)

    parts = [{"type": "image_pil", "image_pil": TALL}, {"type": "text", "text": "What?"}]
    ours = pipeline.gate.chat_prompt([{"role": "user", "content": parts}])
    parts[0] = {"type": "image", "image": TALL}
    theirs = transformers.ProcessorMixin.apply_chat_template(
        reference.processor,
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
    )
    assert ours["prompt_token_ids"] == [int(token) for token in theirs[0]]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_preempted_request_resumes(name, tmp_path):
    reference, mark = Seen(tmp_path, write_checkpoint(tmp_path, name)), RECIPES[name].mark
    pipeline = Pipeline(tmp_path, max_model_len=64, kv_cache_memory_bytes=60_000)
    prompts = [(f"{n}{mark}", [picture(50, 30, n)]) for n in range(3)]
    pipeline.check(reference, prompts, max_tokens=30)
    assert pipeline.engine.load.preemptions


def test_graphs_serve_the_text_after_an_image(tmp_path, monkeypatch):
    platform = Replaying(EngineConfig(model=""))
    monkeypatch.setattr("headrace.plugin.assembly.select_platform", lambda *_: platform)
    reference = Seen(tmp_path, write_checkpoint(tmp_path, "qwen3_vl"))
    pipeline, prompts = Pipeline(tmp_path), prompts_for("qwen3_vl")
    pipeline.check(reference, prompts)
    platform.replays = 0
    with counting_encodings() as encodings:  # the prefix cache has the images, so no step does
        pipeline.check(reference, [(prompts[3][0] + " Say.", [WIDE])], max_tokens=4)
    assert (platform.replays, encodings.call_count) == (4, 0)

    model = pipeline.engine._runner._model
    target = Target(platform.ops, platform.device, torch.float32, 4, True)
    batch = Trial(model, torch.ones(2, 8), target).next_batch({0: 3, 1: 1}, padding=2)
    assert first_wait(lambda: model._mrope.place(batch), platform.device) is None


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_drafts_are_verified_after_images(name, tmp_path):
    """The drafter is the model itself, but is shown no image."""
    reference = Seen(tmp_path, write_checkpoint(tmp_path, name))
    drafts = {"model": str(tmp_path), "self_tuning": False}
    pipeline = Pipeline(tmp_path, speculative_config=drafts, async_scheduling=True)
    pipeline.check(reference, prompts_for(name)[:3], max_tokens=10)
    acceptance = pipeline.engine.load.acceptance
    assert 0 < sum(acceptance.accepted) < acceptance.drafted


def test_an_adapter_answers_about_images(tmp_path):
    name, base = "qwen3_vl", tmp_path / "base"
    reference = Seen(base, write_checkpoint(base, name))
    tuned = Tuned(base, tmp_path / "tuned", model=reference.model, target_modules=SEVEN, r=4)
    pipeline = Pipeline(base, enable_lora=True)  # peft has changed `reference.model` in place
    add, adapter = pipeline.engine.add, adapter_in(tuned.folder)
    pipeline.engine.add = lambda request: add(structs.replace(request, adapter=adapter))
    pipeline.check(reference, prompts_for(name)[:3])


def test_a_compiled_model_takes_images(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")  # so that what the engine sets is undone
    monkeypatch.setattr(CpuPlatform, "compiler", "eager")
    reference = Seen(tmp_path, write_checkpoint(tmp_path, "qwen2_5_vl"))
    Pipeline(tmp_path, device="cpu", compile=True).check(reference, prompts_for("qwen2_5_vl"))
    torch.compiler.reset()


def test_an_image_is_encoded_once(tmp_path):
    write_checkpoint(tmp_path, "idefics3")
    pipeline = Pipeline(tmp_path, enable_prefix_caching=False)
    with counting_encodings() as encodings:
        pipeline.run([("<image>", [WIDE]), ("Elsewhere: <image>", [WIDE.copy()])])
        assert encodings.call_count == 1
        pipeline.run([("<image><image>", [WIDE, OTHER])])
        assert encodings.call_count == 2


def test_an_image_that_the_encoder_fails_on_fails_alone(tmp_path):
    name = "qwen3_vl"
    reference, mark = Seen(tmp_path, write_checkpoint(tmp_path, name)), RECIPES[name].mark
    pipeline = Pipeline(tmp_path, async_scheduling=True, max_num_batched_tokens=64)
    prompts = [(f"{n}{mark} what is it?", [picture(50, 30, n)]) for n in range(3)]
    bad = {"prompt": prompts[1][0], "multi_modal_data": {"image": prompts[1][1]}}
    (item,) = pipeline.gate.check(bad, SamplingParams()).requests[0].media

    def forward(self, given, forward=Encoder.forward):
        if given.key == item.key:
            raise torch.OutOfMemoryError
        return forward(self, given)

    with patch.object(Encoder, "forward", forward):
        answers = pipeline.run(prompts)
    assert pipeline.errors == ["The encoder failed (OutOfMemoryError). The log says why."]
    assert [len(answer.tokens) for answer in answers] == [5, 0, 5]
    for prompt, answer in zip(prompts[::2], answers[::2], strict=True):
        reference.show(*prompt)
        assert_matches(answer, reference)
    pipeline.check(reference, [prompts[1]])  # what was computed without the image was not cached
    assert pipeline.engine.load.pages_in_use == 0


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_bfloat16_is_as_close_as_transformers_own(name, tmp_path):
    processor, every = write_checkpoint(tmp_path, name), TEXT["vocab_size"]
    exact, peer = Seen(tmp_path, processor), Seen(tmp_path, processor, "bfloat16")
    pipeline, prompt = (
        Pipeline(tmp_path, dtype="bfloat16", max_logprobs=every),
        prompts_for(name)[0],
    )
    answers = pipeline.run([prompt], logprobs=every, prompt_logprobs=every)
    assert answers[0].prompt == exact.show(*prompt) == peer.show(*prompt)
    ours, theirs = logit_errors(answers, exact, peer)
    assert ours <= 1.5 * theirs


@pytest.mark.hub
def test_smolvlm_reads_a_drawing_as_transformers_does():
    folder = fetch(
        "HuggingFaceTB/SmolVLM-256M-Instruct", ["config.json", "*.json", "model.safetensors"]
    )
    # One tile of a quarter of the usual area, which makes the encoder cheap.
    small = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}}
    pipeline = Pipeline(
        folder,
        mm_processor_kwargs=small,
        max_model_len=64,
        max_num_batched_tokens=32,
        kv_cache_memory_bytes=8 << 20,
    )
    images = pillow_processor("Idefics3").from_pretrained(folder, **small)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reference = Seen(folder, transformers.Idefics3Processor(images, tokenizer, image_seq_len=16))
    text = "<|im_start|>User:<image>What color is the circle?<end_of_utterance>\nAssistant:"
    prompts = []
    for colour in "red", "blue":
        ImageDraw.Draw(image := Image.new("RGB", (320, 320), "white")).circle(
            (160, 160), 110, colour
        )
        prompts.append((text, [image]))
    red, blue = (tokenizer.decode(a.tokens).lower() for a in pipeline.check(reference, prompts))
    assert "red" in red and "blue" in blue
