"""The scheduler under drafts that are accepted in part, on the simulated device."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from headrace.config.speculation import Speculation
from headrace.protocol.cache import Capacity
from headrace.protocol.request import Request
from headrace.protocol.speculation import Drafting
from headrace.protocol.step import NO_TOKEN, StepResult
from tests.scheduling.simulation import VOCAB, Device, Simulation, alone, next_token, score_of
from tests.scheduling.test_scheduler import SEEDED, check_answer, fitted, requests, simulations


class Verifying(Device):
    """It owns the lengths, and takes a plan's starts only as bounds. It also keeps the time."""

    accuracy = 0.7  # of the drafts that it makes itself
    seconds_a_token = 0.0  # beside one for each step

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.chance, self.now = random.Random(0), 0.0

    def run(self, plan):
        self.now += 1 + self.seconds_a_token * sum(plan.counts)
        admitted, exact = {admission.slot for admission in plan.admissions}, []
        for slot, start in zip(plan.slots, plan.starts, strict=True):
            exact.append(start if slot in admitted else self.slots[slot].computed)
            assert exact[-1] <= start
        if not plan.verifies:
            return super().run(replace(plan, starts=exact))

        assert not (plan.admissions or plan.scorings or plan.restores)
        assert sum(plan.counts) <= self.capacity.drafting.most_tokens
        for grant in plan.grants:
            for index, page in enumerate(grant.pages, grant.first):
                assert self.slots[grant.slot].pages.setdefault((grant.group, index), page) == page
        guesses, result = {guess.slot: guess for guess in plan.guesses}, StepResult([])
        for row, (index, count) in enumerate(zip(plan.slots, plan.counts, strict=True)):
            slot = self.slots[index]
            start, known = slot.computed, len(slot.tokens)
            assert start == known - 1
            assert not self.capacity.saved_states or self.states[index] == slot.entry(start - 1)
            slot.tokens += self._drafts(slot, guesses.get(index), count - 1)
            self._compute(slot, count)
            drawn = []
            for end in range(known, known + count):
                drawn.append(next_token(slot.tokens[:end]))
                if slot.tokens[end : end + 1] != drawn[-1:]:
                    break
            slot.tokens[known:] = [max(token, 0) for token in drawn]
            assert len(slot.tokens) <= len(slot.request.prompt) + slot.request.max_tokens
            slot.computed = len(slot.tokens) - 1
            self.states[index] = slot.entry(slot.computed - 1)
            result.tokens.append(drawn)
            if slot.request.logprobs is not None:
                ends = range(known + 1, len(slot.tokens) + 1)
                result.scores[row] = [score_of(slot.tokens[:end]) for end in ends]
        for copy in plan.saves:
            self.saved[copy.saved] = self.states[copy.slot]
        return result

    def _drafts(self, slot, guess, count):
        if self.capacity.drafting.settings.looks_up and count:
            drafts = guess.tokens[len(slot.tokens) - guess.first :][:count]
            assert len(drafts) == count
            return drafts
        drafts = []
        for _ in range(count):
            right = next_token(slot.tokens + drafts)
            wrong = right == NO_TOKEN or self.chance.random() >= self.accuracy
            drafts.append((right + wrong) % VOCAB)
        return drafts

    def _compute(self, slot, count):
        start, size = slot.computed, self.capacity.page_size
        reach = 1 + self.capacity.drafting.reach if count > 1 else 0
        for group in range(len(self.capacity.groups)):
            for position in range(start, start + max(count, reach)):
                self.check_writable(page := slot.pages[group, position // size])
                self.memory[page][position % size] = group, slot.entry(position)
        slot.computed += count
        self._attend(slot, start)


def speculating(capacity, depth=1, prefix_caching=True, drafts=3, reach=0, **entries):
    limits = drafts, capacity.max_num_seqs, capacity.max_num_batched_tokens, reach
    capacity = replace(capacity, drafting=Drafting(Speculation(**entries), *limits))
    simulation = Simulation(capacity, depth, prefix_caching)
    simulation.device = Verifying(capacity, simulation._check_writable)
    simulation.scheduler._speculator.clock = lambda: simulation.device.now
    return simulation


DRAFTERS = [
    {"method": "draft_model"},
    {"method": "dflash", "reach": 4},
    {"method": "suffix", "suffix_decoding_max_cached_requests": 0},
    {"method": "ngram", "prompt_lookup_min": 1},
]


@settings(SEEDED, max_examples=200)
@given(
    simulations(),
    st.sampled_from(DRAFTERS),
    st.sampled_from([1, 3, 9]),
    st.lists(
        st.tuples(requests(), st.sampled_from([0, 1, 3, 9]), st.none() | st.integers(0, 11)),
        min_size=2,
        max_size=6,
    ),
)
def test_answers_do_not_depend_on_drafts_and_nothing_leaks(plain, drafter, drafts, arrivals):
    options = plain.depth, plain.prefix_caching, drafts
    simulation, sent = speculating(plain.capacity, *options, self_tuning=False, **drafter), []
    for request, steps, victim in arrivals:
        sent.append(fitted(request, simulation, id=len(sent)))
        simulation.add(sent[-1])
        for _ in range(steps):
            simulation.step()
        if victim is not None:
            simulation.abort(victim)
    simulation.drain()
    for request in sent:
        check_answer(simulation, request)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_row_that_is_computed_again_is_not_verified_one_token_short(depth):
    """A state is saved just before the last token that it kept, so one row ends there."""
    capacity = Capacity(40, 4, 40, 2, 4, saved_states=4)
    simulation = speculating(capacity, depth, method="draft_model", self_tuning=False)
    beside, request = Request(0, [1], 30), Request(1, [2], 12)
    simulation.add(beside)
    expected, _ = alone(request)
    simulation.add(replace(request, answered=tuple(expected[:4])))
    simulation.drain()
    assert [token for update in simulation.updates[1] for token in update.tokens] == expected[4:]
    check_answer(simulation, beside)


ROOMY = Capacity(400, 8, 160, 8, 64)


def time_to_answer(simulation, rows=1, first_id=0, salt=""):
    started = simulation.device.now
    for row in range(rows):
        simulation.add(Request(first_id + row, [row % VOCAB, row // VOCAB], 150, cache_salt=salt))
    simulation.drain()
    return simulation.device.now - started


@pytest.mark.parametrize("depth", [1, 2])
def test_an_earlier_answer_drafts_only_within_its_salt(depth):
    simulation = speculating(ROOMY, depth, drafts=9, method="suffix")
    first, other_salt, again = (
        time_to_answer(simulation, first_id=index, salt=salt) for index, salt in enumerate("aba")
    )
    assert min(first, other_salt) > 120
    assert again < 45


@pytest.mark.parametrize(
    ("accuracy", "seconds_a_token", "rows", "least_gain"),
    [
        (0.9, 0.02, 1, 3.0),  # long drafts pay
        (0.6, 0.25, 1, 1.15),  # short ones do
        (0.0, 0.25, 1, 0.95),  # a drafter that is never right is given up on
        (0.6, 0.5, 6, 0.96),  # and so is any, where the batch leaves no time to spare
    ],
)
def test_the_draft_length_follows_acceptance_and_cost(accuracy, seconds_a_token, rows, least_gain):
    simulation = speculating(ROOMY, drafts=7, method="draft_model")
    simulation.device.accuracy, simulation.device.seconds_a_token = accuracy, seconds_a_token
    plain = 150 * (1 + seconds_a_token * rows)
    time_to_answer(simulation, rows)
    assert plain / time_to_answer(simulation, rows, first_id=rows) >= least_gain


def test_a_batch_of_the_size_to_disable_gets_no_drafts():
    entries = {"method": "draft_model", "self_tuning": False, "disable_by_batch_size": 2}
    simulation = speculating(ROOMY, **entries)
    time_to_answer(simulation, rows=2)
    assert simulation.scheduler.load.acceptance.drafts == 0
    time_to_answer(simulation, first_id=2)
    assert simulation.scheduler.load.acceptance.drafts > 0
