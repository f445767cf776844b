import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from headrace.ops.contracts import Ops
from headrace.protocol.step import NO_TOKEN
from tests.ops.cases import int32, random_tensor, sampling_table, slot_table

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "top_k": 5, "top_p": 0.5},
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 3},
    {"temperature": 1.5, "top_k": 3000},
    {"top_p": 0.8},
    {"temperature": 3, "top_p": 0.02},
    {"temperature": 2, "min_p": 0.3},
    {"temperature": 2, "top_k": 20, "top_p": 0.6},
    {"temperature": 4, "top_k": 4000, "top_p": 0.1, "min_p": 0.01},
]


def sample(ops, logits, settings, position=11):
    rows, device = len(settings), logits.device
    slots = int32(range(rows), device).flip(0)
    table = sampling_table(settings[::-1], device)
    return ops.sample(logits, table, slots, int32([position] * rows, device)).tolist()


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 6}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 8, "top_p": 0.8, "min_p": 0.05}],
    ids=str,
)
@pytest.mark.parametrize("vary", ["seed", "position"])
def test_the_reference_draws_from_the_distribution_that_transformers_defines(settings, vary):
    draws, logits = 20_000, random_tensor(1, 24)
    warped = logits / 1.3
    for name, warper in (
        ("top_k", TopKLogitsWarper),
        ("top_p", TopPLogitsWarper),
        ("min_p", MinPLogitsWarper),
    ):
        warped = warper(settings[name])(None, warped) if name in settings else warped
    expected = warped.softmax(-1)[0] * draws

    rows = [settings | {"temperature": 1.3, "seed": i * (vary == "seed")} for i in range(draws)]
    positions = int32(range(draws)) * (vary == "position")
    tokens = Ops.sample(
        logits.expand(draws, -1), sampling_table(rows), int32(range(draws)), positions
    )
    counts, kept = tokens.bincount(minlength=24), expected > 0
    assert not counts[~kept].any()
    freedom = kept.sum() - 1
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_squared < freedom + 4.5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("ties", [False, True])
def test_sampling_picks_the_references_tokens(target, dtype, ties):
    vocab, repeats = (151_936, 20) if target.device != "cpu" else (9_001, 2)
    settings = SETTINGS * repeats
    logits = random_tensor(len(settings), vocab, device=target.device) * 3
    logits = (logits.round() if ties else logits).to(dtype)
    logits[:, 2048:4100] = -torch.inf
    assert sample(target.ops, logits, settings) == sample(Ops, logits, settings)


def test_fewer_candidates_than_top_k(target):
    logits = torch.full((6, 5000), -torch.inf, device=target.device)
    logits[:, [7, 4500, 4999]] = torch.tensor([1.0, 1.1, -50], device=target.device)
    settings = [{"top_k": 50, "top_p": 0.9}] * 6
    tokens = sample(target.ops, logits, settings)
    assert tokens == sample(Ops, logits, settings)
    assert set(tokens) == {7, 4500}


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 9, "top_p": 0.5}], ids=str)
def test_a_row_that_is_not_numbers_spoils_only_itself(target, settings):
    logits = random_tensor(4, 5000, device=target.device)
    logits[0, 4321], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3, 99] = 100
    for ops in (Ops, target.ops):
        assert sample(ops, logits, [settings] * 4) == [NO_TOKEN] * 3 + [99]


def test_penalties(target):
    table, slots, _ = slot_table([(39, 1), (9, 1)], target.device, vocab=30)
    settings = {"repetition_penalty": 1.5, "presence_penalty": 0.25, "frequency_penalty": -0.5}
    params = sampling_table([settings] * 16, target.device)
    logits = random_tensor(2, 50, device=target.device)
    actual = target.ops.penalize(logits.clone(), params, int32(slots, target.device), table, 45)
    for row, length in enumerate([40, 10]):
        history = table.tokens[slots[row], :length].long()
        expected = RepetitionPenaltyLogitsProcessor(1.5)(history[None], logits[row, None])[0]
        counts = history[length // 2 :].bincount(minlength=50)
        torch.testing.assert_close(actual[row], expected - 0.25 * (counts > 0) + 0.5 * counts)


@pytest.mark.parametrize("vocab", [3, 64, 1001])
def test_each_row_is_penalized_by_its_own_settings(target, vocab):
    rows = [(39, 1), (9, 1), (0, 1), (30, 1), (20, 1)]
    table, slots, _ = slot_table(rows, target.device, vocab=vocab)
    names = ["repetition_penalty", "presence_penalty", "frequency_penalty"]
    settings = [{}] * 16
    penalties = [(2, 0, 0), (1, 1, 0), (0.5, 0, 2), (1, 0, 0), (3, -1, 0.3)]
    for slot, values in zip(slots, penalties, strict=True):
        settings[slot] = dict(zip(names, values, strict=True))
    logits = random_tensor(len(rows), vocab, device=target.device)
    logits[:, 1] = -torch.inf
    rest = sampling_table(settings, target.device), int32(slots, target.device), table, 45
    torch.testing.assert_close(
        target.ops.penalize(logits.clone(), *rest), Ops.penalize(logits, *rest)
    )


def test_scores(target):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]], device=target.device).log() + 5
    scores = target.ops.score(logits, int32([2], target.device), 2)
    assert scores.logprobs.exp().item() == pytest.approx(0.2)
    assert scores.ranks.tolist() == [3]
    assert scores.top_ids.tolist() == [[1, 3]]
    assert scores.top_logprobs.exp()[0].tolist() == pytest.approx([0.4, 0.3])


def test_a_mask_has_a_bit_for_each_token_from_the_lowest(target):
    logits = torch.arange(30.0, device=target.device).view(3, 10)
    masks = torch.tensor([[255, 255, 0, 0], [0b101, 0b10, 255, 255]], dtype=torch.uint8)
    masked = target.ops.constrain(logits, masks.to(target.device), int32([1, 0, 1], target.device))
    assert masked[masked != -torch.inf].tolist() == [0, 2, 9, *range(10, 20), 20, 22, 29]
    assert logits.isfinite().all()
