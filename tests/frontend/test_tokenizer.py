"""The tokenizer and the chat template, against transformers."""

import sys

import pytest
from transformers import AutoTokenizer

from headrace.errors import RequestError, StartupError
from headrace.frontend.template import ChatTemplate
from headrace.frontend.tokenizer import Tokenizer
from headrace.models.files import METADATA, TOKENIZER, fetch
from tests.checkpoints import edit_json, write_tokenizer

TEXTS = ["", "the wheel", " the  water\n\n", "Größe 大小 🚀", "<s>a</s> the", "12345 <|im_end|>"]
CHAT = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": " Größe? "},
    {"role": "assistant", "content": "It is"},
]
DIALECT = """\
{% for message in messages %}
    {% if message.role == "system" and skip_system %}{% continue %}{% endif %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ messages[:2] | tojson }} {{ messages[0] | tojson(indent=2) }} {{ strftime_now("%%") }}
{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}
"""


def assert_same(ours, theirs):
    assert ours.eos_id == theirs.eos_token_id
    for text in TEXTS:
        for special in (False, True):
            ids = ours.encode(text, special)
            assert ids == theirs.encode(text, add_special_tokens=special)
            assert ours.decode(ids) == theirs.decode(ids)
    for start, resume in [(True, False), (False, False), (False, True)]:
        options = {"add_generation_prompt": start, "continue_final_message": resume}
        expected = theirs.apply_chat_template(CHAT, tokenize=False, **options)
        assert ours.template.render(CHAT, **options) == expected


def assert_same_in(folder):
    assert_same(Tokenizer(folder), AutoTokenizer.from_pretrained(folder))


def test_tiny_tokenizers(tokenizer_pair):
    assert_same(*tokenizer_pair)


@pytest.mark.hub
def test_a_real_tokenizer():
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", METADATA + TOKENIZER)
    assert_same_in(folder)
    ours = Tokenizer(folder)
    for token in range(49152):
        assert ours.token_bytes(token).decode(errors="replace") == ours.decode([token])


def test_a_piece_keeps_its_leading_space(tokenizer_pair):
    ours, _ = tokenizer_pair
    assert ours.decode_piece(ours.encode("a the")[-1]) == " the"


@pytest.mark.parametrize("skip_system", [False, True])
def test_the_template_dialect(tokenizer_pair, skip_system):
    ours, theirs = tokenizer_pair
    extra = {"skip_system": skip_system}
    expected = theirs.apply_chat_template(
        CHAT, chat_template=DIALECT, tokenize=False, add_generation_prompt=True, **extra
    )
    assert ours.template.render(CHAT, chat_template=DIALECT, chat_template_kwargs=extra) == expected


@pytest.mark.parametrize("named", [False, True])
def test_a_template_inside_the_config(tmp_path, named):
    path = write_tokenizer(tmp_path) / "chat_template.jinja"
    template = path.read_text()
    if named:
        template = [{"name": "rag", "template": "no"}, {"name": "default", "template": template}]
    path.unlink()
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    assert_same_in(tmp_path)


def test_a_token_declared_in_the_config_alone(tmp_path):
    size = len(AutoTokenizer.from_pretrained(write_tokenizer(tmp_path)))
    added = {str(size): {"content": "<|im_end|>", "special": True, "normalized": False}}
    edit_json(
        tmp_path / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<|im_end|>"
    )
    assert_same_in(tmp_path)
    assert Tokenizer(tmp_path).eos_id == size


def test_a_tokenizer_from_before_tokenizer_json(tmp_path):
    theirs = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path))
    theirs.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert Tokenizer(tmp_path).encode(TEXTS[3]) == theirs.encode(TEXTS[3])


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(StartupError, match=r"no tokenizer\.json.*skip_tokenizer_init"):
        Tokenizer(tmp_path)
    edit_json(write_tokenizer(tmp_path) / "tokenizer_config.json", eos_token={"text": "</s>"})
    with pytest.raises(StartupError, match=r"tokenizer_config\.json.*malformed"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version"')
    with pytest.raises(StartupError, match="Download it again"):
        Tokenizer(tmp_path)
    panics = {"type": "Precompiled", "precompiled_charsmap": None}
    edit_json(write_tokenizer(tmp_path) / "tokenizer.json", normalizer=panics)
    with pytest.raises(StartupError, match="Download it again"):
        Tokenizer(tmp_path)


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    template = ChatTemplate("{{ messages[0].content }}", {})
    assert template.render([{"role": "user", "content": parts}]) == "one\ntwo"


@pytest.mark.parametrize(
    ("messages", "options", "says"),
    [
        ([], {}, "at least one"),
        ("hello", {}, "at least one"),
        ([{"content": "hello"}], {}, r"messages\[0\].*role"),
        ([{"role": "user", "content": 0}], {}, r"messages\[0\].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "text parts"),
        (CHAT, {"continue_final_message": True}, "add_generation_prompt"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": False}, "drops"),
        (CHAT, {"chat_template_kwargs": ["x"]}, "chat_template_kwargs"),
        (CHAT, {"chat_template": "{{ raise_exception('Take turns') }}"}, "Take turns"),
        (CHAT, {"chat_template": "{% if %}"}, "chat template"),
        (CHAT, {"chat_template": "{{ messages.pop() }}"}, "unsafe"),
    ],
)
def test_a_bad_conversation_is_refused(messages, options, says):
    with pytest.raises(RequestError, match=says):
        ChatTemplate("constant", {}).render(messages, **options)


def test_a_model_with_no_template_says_so():
    with pytest.raises(RequestError, match="no chat template"):
        ChatTemplate(None, {}).render(CHAT)


def test_pieces_are_remembered_exactly_and_as_no_objects(tokenizer_pair):
    ours = Tokenizer(tokenizer_pair[0].folder)
    tokens = range(len(tokenizer_pair[1]) + 3)  # a model's vocabulary may be padded
    before = sys.getallocatedblocks()
    first = hash(tuple(map(ours.token_bytes, tokens)))
    assert sys.getallocatedblocks() - before < len(tokens) // 4
    assert hash(tuple(map(ours.token_bytes, tokens))) == first
    assert ours.token_bytes(tokens[-1]) == b""
