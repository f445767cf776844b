"""Each sampling parameter through `LLM`, with requests that differ sharing one batch."""

import asyncio
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from headrace import LLM, RequestError, SamplingParams
from tests.checkpoints import SMALL_ENGINE, VOCAB, random_prompts
from tests.matching import TOLERANCE, Reference

PROMPT, OTHER = random_prompts(20, 9)
EOS, LENGTH = 2, 24


@pytest.fixture(scope="module")
def llm(model_folder):
    room = {"kv_cache_memory_bytes": 256 << 10, "max_num_seqs": 16}  # 256 tokens
    with LLM(model_folder, dtype="float32", async_scheduling=True, **SMALL_ENGINE | room) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(model_folder):
    return Reference(model_folder)


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return transformers.AutoTokenizer.from_pretrained(model_folder)


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": LENGTH, "ignore_eos": True} | fields)


def answers(llm, *params, prompt=PROMPT):
    outputs = llm.generate([prompt] * len(params), params, use_tqdm=False)
    return [answer for output in outputs for answer in output.outputs]


def expected_tokens(reference, params):
    """transformers' repetition penalty, then the rest as OpenAI's API defines them."""
    tokens = []
    for _ in range(params.max_tokens):
        logits = reference.logits(PROMPT + tokens)[-1:].clone()
        penalty = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)
        (logits,) = penalty(torch.tensor([PROMPT + tokens]), logits)
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        for token, count in Counter(tokens).items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        tokens.append(logits.argmax().item())
    return tokens


def assert_logprobs(found, tokens, expected, alternatives):
    for position, token, row in zip(found, tokens, expected, strict=True):
        assert position.keys() == {token, *row.topk(alternatives).indices.tolist()}
        for other, entry in position.items():
            assert entry.logprob == pytest.approx(row[other].item(), abs=TOLERANCE)
            lead = row - row[other]
            assert (lead > TOLERANCE).sum() < entry.rank <= (lead >= -TOLERANCE).sum()


def test_penalties_and_bias_apply_to_their_own_request(llm, reference):
    lure = {7: 5.0, 8: 4.5}
    params = [
        greedy(),
        greedy(repetition_penalty=0.3),
        greedy(logit_bias=lure),
        greedy(presence_penalty=2),
        greedy(logit_bias=lure, frequency_penalty=0.7),
        greedy(presence_penalty=-1.5, frequency_penalty=0.3, repetition_penalty=1.2),
    ]
    found = [answer.token_ids for answer in answers(llm, *params)]
    assert found == [expected_tokens(reference, each) for each in params]
    assert len(set(map(tuple, found))) == len(params)


def test_allowed_token_ids_and_bad_words_bind_as_transformers_has_them(llm, reference, tokenizer):
    letters = tokenizer.convert_tokens_to_ids(list("bcdq"))
    (free,) = answers(llm, greedy(allowed_token_ids=letters))
    words = [free.text[:3], free.text[8:10]]
    params = [
        greedy(),
        greedy(allowed_token_ids=letters, bad_words=words[:1]),
        greedy(allowed_token_ids=letters),
        greedy(allowed_token_ids=letters, bad_words=words),
        greedy(allowed_token_ids=letters, bad_words=[free.text[0]]),
    ]
    found = [answer.token_ids for answer in answers(llm, *params)]
    for each, tokens in zip(params, found, strict=True):
        logits = reference.logits(PROMPT + tokens)[len(PROMPT) - 1 : -1].clone()
        if each.allowed_token_ids:
            logits[:, [token for token in range(VOCAB) if token not in letters]] = -torch.inf
        if each.bad_words:
            runs = tokenizer(each.bad_words, add_special_tokens=False).input_ids
            ban = transformers.NoBadWordsLogitsProcessor(runs)
            for at, row in enumerate(logits):
                row[:] = ban(torch.tensor([[EOS, *tokens[:at]]]), row[None])
        assert tokens == logits.argmax(-1).tolist()
    assert len(set(map(tuple, found))) >= 4


def test_a_bad_word_does_not_begin_in_the_prompt(llm, tokenizer):
    b, q = tokenizer.convert_tokens_to_ids(list("bq"))
    params = greedy(logit_bias={q: 100, b: 50}, bad_words=["qq"], max_tokens=4)
    assert answers(llm, params, prompt=[q])[0].text == "qbqb"


def test_samples_follow_the_distribution_that_transformers_gives(llm, reference):
    draws = 400
    filters = [
        ({"top_k": 4}, [transformers.TopKLogitsWarper(4)]),
        ({"top_p": 0.5}, [transformers.TopPLogitsWarper(0.5)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        (
            {"top_k": 8, "top_p": 0.7},
            [transformers.TopKLogitsWarper(8), transformers.TopPLogitsWarper(0.7)],
        ),
    ]
    common = {"temperature": 0.5, "max_tokens": 1, "n": draws, "seed": 0}
    params = [SamplingParams(**common | fields) for fields, _ in filters]
    outputs = llm.generate([OTHER] * len(params), params, use_tqdm=False)
    for output, (_, warpers) in zip(outputs, filters, strict=True):
        scaled = reference.logits(OTHER)[-1:] / 0.5
        (chance,) = transformers.LogitsProcessorList(warpers)(None, scaled).softmax(-1)
        assert chance.count_nonzero() > 1
        counts = torch.tensor([a.token_ids[0] for a in output.outputs]).bincount(minlength=VOCAB)
        assert ((counts - draws * chance).abs() <= 4 * (draws * chance * (1 - chance)).sqrt()).all()


def test_a_seed_decides_the_answers_whatever_else_runs(llm):
    seeded = greedy(temperature=1, seed=-5, n=3)
    alone = answers(llm, seeded)
    crowded = answers(llm, greedy(temperature=1, seed=6), seeded, greedy(temperature=1, n=12))
    assert crowded[1:4] == alone
    assert [answer.index for answer in alone] == [0, 1, 2]
    assert len({tuple(answer.token_ids) for answer in crowded}) == 16


def test_the_ways_to_ask_for_greedy_agree(llm):
    found = answers(llm, greedy(), greedy(temperature=2, top_k=1), greedy(temperature=2, top_p=0))
    assert found[0] == found[1] == found[2]


def test_length_and_end_tokens(llm):
    eager = {"logit_bias": {EOS: 100}, "ignore_eos": False}
    ends, held, ignored, shown, unbounded = answers(
        llm,
        greedy(**eager),
        greedy(**eager, min_tokens=5),
        greedy(logit_bias={EOS: 100}, max_tokens=3),
        greedy(logit_bias={EOS: 100}, max_tokens=3, skip_special_tokens=False),
        greedy(max_tokens=None),
        prompt=PROMPT * 10,
    )
    assert (ends.token_ids, ends.finish_reason, ends.stop_reason) == ([EOS], "stop", None)
    assert (len(held.token_ids), held.token_ids.index(EOS)) == (6, 5)
    assert (ignored.token_ids, ignored.finish_reason) == ([EOS] * 3, "length")
    assert (ends.text, ignored.text, shown.text) == ("", "", "</s>" * 3)
    assert (len(unbounded.token_ids), unbounded.finish_reason) == (256 - 200, "length")


def test_stop_strings_and_ids(llm, tokenizer):
    letters = dict.fromkeys(tokenizer.convert_tokens_to_ids(list("bcdfgjkmpqvxyz")), 50.0)
    spell = {"logit_bias": letters, "frequency_penalty": 2}
    prompt = tokenizer.encode("the wheel")
    (whole,) = answers(llm, greedy(**spell), prompt=prompt)
    text, ids = whole.text, whole.token_ids
    assert text == tokenizer.decode(ids) and len(text) == LENGTH
    stop, token = text[3:6], ids[2]
    found = answers(
        llm,
        greedy(**spell, stop=["never", stop]),
        greedy(**spell, stop=stop, include_stop_str_in_output=True),
        greedy(**spell, stop=stop, min_tokens=7, max_tokens=9),
        greedy(**spell, stop=text[-2:] + "!"),
        greedy(**spell, stop_token_ids=[token]),
        greedy(**spell, stop_token_ids=[token], include_stop_str_in_output=True),
        prompt=prompt,
    )
    assert [(a.text, a.token_ids, a.finish_reason, a.stop_reason) for a in found] == [
        (text[:3], ids[:6], "stop", stop),
        (text[:6], ids[:6], "stop", stop),
        (text[:9], ids[:9], "length", None),
        (text, ids, "length", None),
        (text[:2], ids[:3], "stop", token),
        (text[:3], ids[:3], "stop", token),
    ]


def test_logprobs_are_the_models_own_whatever_the_sampling(llm, reference, tokenizer):
    skewed = {"temperature": 3, "seed": 1, "logit_bias": {7: 9}, "repetition_penalty": 1.5}
    none, *scored = answers(llm, greedy(), greedy(logprobs=0), greedy(logprobs=4, **skewed))
    assert (none.logprobs, none.cumulative_logprob) == (None, None)
    for answer, alternatives in zip(scored, (0, 4), strict=True):
        expected = reference.logits(PROMPT + answer.token_ids).log_softmax(-1)[len(PROMPT) - 1 : -1]
        assert_logprobs(answer.logprobs, answer.token_ids, expected, alternatives)
        total = expected[range(LENGTH), answer.token_ids].sum().item()
        assert answer.cumulative_logprob == pytest.approx(total, abs=TOLERANCE)
        for token, entry in answer.logprobs[0].items():
            assert entry.decoded_token == tokenizer.decode([token])


def test_prompt_logprobs_survive_the_prefix_cache_and_preemption(llm, reference):
    prompts = [*random_prompts(64, 64, 112, seed=1), [5]]
    llm.generate(prompts[0], greedy(max_tokens=1), use_tqdm=False)
    (hit,) = llm.generate(prompts[0], greedy(max_tokens=1), use_tqdm=False)
    assert (hit.num_cached_tokens, hit.prompt_logprobs) == (48, None)
    before = llm._dispatcher.load.preemptions
    outputs = llm.generate(prompts, greedy(prompt_logprobs=2), use_tqdm=False)
    assert llm._dispatcher.load.preemptions > before
    for prompt, output in zip(prompts, outputs, strict=True):
        assert type(output.prompt_logprobs) is list and output.prompt_logprobs[0] is None
        expected = reference.logits(prompt).log_softmax(-1)[:-1]
        assert_logprobs(output.prompt_logprobs[1:], prompt[1:], expected, 2)


def test_every_form_of_prompt(llm, tokenizer):
    text = "the water"
    ids = tokenizer.encode(text)
    forms = [
        text,
        ids,
        np.array(ids),
        torch.tensor(ids),
        {"prompt": text},
        {"prompt_token_ids": ids},
    ]
    singly = [llm.generate(form, greedy(max_tokens=3), use_tqdm=False)[0] for form in forms]
    together = llm.generate(iter(forms), greedy(max_tokens=3), priority=np.arange(6))
    for output in singly + together:
        assert (output.prompt_token_ids, output.outputs) == (ids, singly[0].outputs)
        assert output.finished
    assert [output.prompt for output in together] == [text, None, None, None, text, None]
    assert len({output.request_id for output in singly + together}) == 12
    assert llm.generate([]) == []


def test_chat(llm, tokenizer):
    chats = [[{"role": "user", "content": content}] for content in ("the wheel", "Größe?")]
    several = llm.chat(chats, greedy(), use_tqdm=False)
    for chat, output in zip(chats, several, strict=True):
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert output.prompt_token_ids == expected
        assert llm.chat(chat, greedy(), use_tqdm=False)[0].outputs == output.outputs


def test_get_tokenizer_agrees_with_the_engines_own(llm):
    (output,) = llm.generate("The mill wheel", greedy(), use_tqdm=False)
    assert llm.get_tokenizer().encode("The mill wheel") == output.prompt_token_ids


def test_detokenize_false_gives_tokens_alone(llm):
    spoken, silent = answers(llm, greedy(), greedy(detokenize=False, logprobs=0))
    assert spoken.text and (silent.text, silent.token_ids) == ("", spoken.token_ids)
    assert [entry.decoded_token for entry in silent.logprobs[0].values()] == [None]


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ({"prompts": None}, "prompt"),
        ({"prompts": [PROMPT, []]}, "prompt"),
        ({"prompts": PROMPT, "sampling_params": []}, "sampling_params"),
        ({"prompts": PROMPT, "sampling_params": {"n": 1}}, "sampling_params"),
        ({"prompts": PROMPT, "priority": [1, 2]}, "priority"),
    ],
)
def test_a_bad_call_is_refused_by_name(llm, arguments, param):
    with pytest.raises(RequestError) as caught:
        llm.generate(**arguments)
    assert caught.value.param == param


def test_it_works_inside_a_running_loop_and_from_threads(llm):
    async def notebook_cell():
        return answers(llm, greedy())

    expected = answers(llm, greedy())
    assert asyncio.run(notebook_cell()) == expected
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: answers(llm, greedy()), range(3))) == [expected] * 3


def test_after_ctrl_c_the_engine_is_free_and_ready(llm, monkeypatch):
    expected, pump = answers(llm, greedy()), llm._dispatcher.pump

    def pump_then_interrupt():
        pump()
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._dispatcher, "pump", pump_then_interrupt)
        answers(llm, greedy(max_tokens=None, n=100))
    signal.signal(signal.SIGINT, previous)
    assert answers(llm, greedy()) == expected
    load = llm._dispatcher.load
    assert (load.running, load.waiting) == (0, 0)
