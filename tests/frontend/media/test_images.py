"""Prompts with images at the gate, with no engine behind it."""

import io
import shutil

import msgspec
import numpy as np
import pytest

from headrace import RequestError, SamplingParams, StartupError
from headrace.config.engine import EngineConfig
from headrace.frontend.gate import Gate
from headrace.frontend.media import images as images_module
from headrace.frontend.tokenizer import Tokenizer
from headrace.protocol.cache import Capacity
from headrace.protocol.messages import Ready, Submit
from tests.checkpoints import edit_json
from tests.models.vision.tiny import RECIPES, TEXT, data_url, picture, write_checkpoint

MARK = RECIPES["qwen2_5_vl"].mark
WIDE, TALL = picture(50, 30), picture(24, 60, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")
    return folder


def make_gate(folder, takes_images=True, step=64, **settings):
    ready = Ready(Capacity(64, 4, 128, 4, step), TEXT["vocab_size"], takes_images=takes_images)
    return Gate(EngineConfig(model=str(folder), **settings), folder, Tokenizer(folder), ready)


def request(gate, images, prompt=MARK, **params):
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    prompt = {key: prompt, "multi_modal_data": {"image": images}}
    return gate.check(prompt, SamplingParams(**params)).requests[0]


def part(image, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(image), **fields}}


def text(words):
    return {"type": "text", "text": words}


def test_every_way_to_give_a_picture_is_the_same_item(folder, tmp_path):
    gate, path = make_gate(folder, allowed_local_media_path=str(tmp_path)), tmp_path / "a.webp"
    WIDE.save(path, lossless=True)
    first = request(gate, WIDE)
    for given in [WIDE], np.asarray(WIDE), data_url(WIDE), path, path.as_uri(), path.read_bytes():
        assert request(gate, given).media == first.media
    as_ids = request(gate, WIDE, gate.tokenizer_for("").encode(MARK))
    assert (as_ids.prompt, as_ids.media) == (first.prompt, first.media)

    TALL.save(path)  # a file is known by its bytes, not by its name
    assert request(gate, path).media[0].key != first.media[0].key


def test_processed_files_are_kept_within_a_limit(folder, monkeypatch):
    gate, files = make_gate(folder), [data_url(picture(50, 30, seed)) for seed in range(3)]

    def pixels(index):
        return request(gate, files[index]).media[0].inputs["pixel_values"]

    first = pixels(0)
    monkeypatch.setattr(images_module, "CACHE_BYTES", 2.5 * len(first.data))
    second = pixels(1)
    assert pixels(0) is first
    pixels(2)
    assert pixels(0) is first and pixels(1) is not second


EACH = "{% for m in messages %}{{ m.role }}:BODY;{% endfor %}"
PARTS = "{% for p in m.content %}{{ p.text or '(<|image_pad|>)' }}{% endfor %}"
EITHER = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}"
USER_ONLY = f"{{% if m.role == 'user' %}}{EITHER}{{% else %}}OTHERS{{% endif %}}"
OWN = "(<|image_pad|>)"


@pytest.mark.parametrize(
    ("body", "in_user", "in_tool"),
    [
        (PARTS, OWN, OWN),
        (EITHER, OWN, OWN),
        (USER_ONLY.replace("OTHERS", "{{ m.content }}"), OWN, MARK),
        (USER_ONLY.replace("OTHERS", "{{ '' + m.content }}"), OWN, MARK),
        ("{{ m.content }}", MARK, MARK),
    ],
    ids=["lists only", "either", "prints a tool's list", "fails on a tool's list", "strings only"],
)
def test_no_template_loses_an_image_or_a_word(folder, body, in_user, in_tool):
    gate = make_gate(folder)
    messages = [
        {"role": "user", "content": [text("a"), text("b"), part(WIDE), text("c")]},
        {"role": "assistant", "content": "d"},
        {"role": "tool", "content": [part(TALL)]},
    ]
    prompt = gate.chat_prompt(messages, chat_template=EACH.replace("BODY", body))
    assert prompt["prompt"] == f"user:a\nb{in_user}c;assistant:d;tool:{in_tool};"
    keys = [item.key for item in gate.check(prompt, SamplingParams()).requests[0].media]
    assert keys == [request(gate, image).media[0].key for image in (WIDE, TALL)]
    plain = gate.chat_prompt(messages[1:2], chat_template=EACH.replace("BODY", body))
    assert plain["prompt"] == "assistant:d;"


def test_low_detail_takes_fewer_tokens(folder):
    gate = make_gate(folder, mm_processor_kwargs={"max_pixels": 10**6})

    def tokens(detail):
        content = [part(picture(800, 8), detail=detail)]
        prompt = gate.chat_prompt([{"role": "user", "content": content}])
        return prompt["multi_modal_data"].media[0].cost

    assert (tokens("high"), tokens("low")) == (800 // 8, 512 // 8)
    with pytest.raises(RequestError, match="detail is not one of"):
        tokens("fine")


@pytest.mark.parametrize(
    ("images", "prompt", "says"),
    [
        ([WIDE] * 2, MARK, "once for each image and nowhere else. It has 1 for 2"),
        (WIDE, "No place for it", "It has 0 for 1"),
        ([WIDE] * 10, MARK * 10, "has 10 images, and limit_mm_per_prompt allows 9"),
        ([WIDE] * 9, MARK * 9, "128 tokens, .* images alone take at least 135"),
        ([WIDE, b"text"], MARK * 2, "Image 2 is not a JPEG"),
        (io.StringIO(), MARK, "Image 1 must be a pillow image"),
    ],
)
def test_refusals(folder, images, prompt, says):
    with pytest.raises(RequestError, match=says) as caught:
        request(make_gate(folder, limit_mm_per_prompt={"image": 9, "video": 0}), images, prompt)
    assert caught.value.param == "multi_modal_data"


def test_other_refusals(folder, tmp_path):
    with pytest.raises(RequestError, match='only "image"'):
        make_gate(folder).check(
            {"prompt": "a", "multi_modal_data": {"video": []}}, SamplingParams()
        )
    with pytest.raises(RequestError, match="cannot shorten a prompt that has images"):
        request(make_gate(folder), WIDE, truncate_prompt_tokens=5)
    write_checkpoint(tmp_path, "gemma3")
    with pytest.raises(
        RequestError, match="16 tokens in one step, and max_num_batched_tokens is 15"
    ):
        request(make_gate(tmp_path, step=15), WIDE, "<start_of_image>")
    with pytest.raises(RequestError, match="cannot hold <image_soft_token> itself"):
        request(make_gate(tmp_path), WIDE, "<start_of_image><image_soft_token>")


def test_a_model_that_takes_no_images_says_why(folder, tmp_path, monkeypatch):
    def reason(folder, **settings):
        gate = make_gate(folder, **settings)
        assert gate.check("Text still works", SamplingParams()).requests
        with pytest.raises(RequestError) as caught:
            request(gate, WIDE)
        return str(caught.value)

    assert "allows no images" in reason(folder, limit_mm_per_prompt={"image": 0})
    assert "not verified for models of type glm4v" in reason(
        folder, hf_overrides={"model_type": "glm4v"}
    )
    assert "only this model's text path" in reason(folder, takes_images=False)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "preprocessor_config.json", patch_size=8)
    assert "the processor gives pixels of shape" in reason(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in reason(tmp_path)
    monkeypatch.setattr("headrace.models.vision.processor.find_spec", lambda name: None)
    assert "pip install '.[vision]'" in reason(folder)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"limit_mm_per_prompt": {"video": 1}}, "cannot hold video: 1"),
        ({"limit_mm_per_prompt": {"image": "2"}}, "cannot hold image: '2'"),
        ({"mm_processor_kwargs": {"max_pixel": 1}}, "Did you mean max_pixels"),
        ({"mm_processor_kwargs": {"patch_size": 8}}, "mm_processor_kwargs cannot be used"),
    ],
)
def test_bad_settings(folder, settings, says):
    with pytest.raises(StartupError, match=says):
        make_gate(folder, **settings)


@pytest.mark.parametrize("kind", ["image", "input_audio", "video_url"])
@pytest.mark.parametrize("beside", [text("What?"), part(WIDE)])
def test_a_part_that_cannot_be_read_is_not_taken_for_its_empty_text(folder, kind, beside):
    content = [{"type": kind, kind: data_url(TALL), "text": ""}, beside]
    with pytest.raises(RequestError, match="a list of text parts and images"):
        make_gate(folder).chat_prompt([{"role": "user", "content": content}])


def test_pixels_cross_to_the_engine_once_however_many_answers_and_prompts_share_them(folder):
    gate, params = make_gate(folder), SamplingParams(n=8)
    prompts = [
        {"prompt": f"{n}{MARK * 2}", "multi_modal_data": {"image": [WIDE, TALL]}} for n in "ab"
    ]
    requests = [
        each for prompt in ["text", *prompts] for each in gate.check(prompt, params).requests
    ]
    sent = msgspec.msgpack.encode(Submit.pack(requests))
    assert [sent.count(item.inputs["pixel_values"].data) for item in requests[-1].media] == [1, 1]
    received = msgspec.msgpack.decode(sent, type=Submit).unpack()
    assert received == requests
    assert received[8].media[0].inputs is received[-1].media[0].inputs
