"""What it means to match transformers, and an engine in this process to put to that test."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from headrace.config.engine import EngineConfig
from headrace.engine.core import Engine
from headrace.protocol.request import Request, Score
from tests.checkpoints import SMALL_ENGINE

TOLERANCE = 1e-3
_ids = itertools.count()


@dataclass
class Answer:
    """Everything that the engine said of one request."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    cached_tokens: int = 0
    finish: str | None = None


def start_engine(folder: Path, **settings) -> Engine:
    return Engine(EngineConfig(model=str(folder), **SMALL_ENGINE | settings), folder)


def run(engine: Engine, prompts, max_tokens: int, **fields) -> list[Answer]:
    """Run the prompts together to their end. `fields` are those of `Request`."""
    answers = {next(_ids): Answer(prompt) for prompt in prompts}
    for request_id, answer in answers.items():
        engine.scheduler.add(Request(request_id, answer.prompt, max_tokens, **fields))
    while not engine.scheduler.idle:
        for update in engine.step():
            answer = answers[update.id]
            answer.tokens += update.tokens
            answer.scores += update.scores or []
            answer.prompt_scores += update.prompt_scores or []
            answer.cached_tokens += update.cached_tokens
            answer.finish = update.finish
    return list(answers.values())


class Reference:
    """transformers' model, on the CPU."""

    def __init__(self, folder: Path, dtype="float32") -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")  # 5.17's default leaves the cap out

    @torch.inference_mode()
    def logits(self, tokens: list[int]) -> torch.Tensor:
        """[tokens, vocab]: row i predicts the token after position i."""
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].float()

    def logprobs(self, answer: Answer) -> torch.Tensor:
        """One row for every token of the prompt and the answer but the first."""
        return self.logits(answer.prompt + answer.tokens[:-1]).log_softmax(-1)


def assert_matches(answer: Answer, reference: Reference) -> None:
    """The float32 rule: the same greedy tokens, and every reported logprob within 1e-3."""
    expected = reference.logprobs(answer)
    assert answer.tokens == expected[len(answer.prompt) - 1 :].argmax(-1).tolist()
    assert len(answer.scores) == len(answer.tokens) > 0
    assert len(answer.prompt_scores) in (0, len(answer.prompt) - 1)
    scores = answer.prompt_scores + answer.scores
    tokens = (answer.prompt + answer.tokens)[-len(scores) :]
    for score, token, row in zip(scores, tokens, expected[-len(scores) :], strict=True):
        assert abs(score.logprob - row[token]) <= TOLERANCE
        lead = row - row[token]
        assert (lead > TOLERANCE).sum() < score.rank <= (lead >= -TOLERANCE).sum()
        for top in (row[score.top_ids], row.topk(len(score.top_ids)).values):
            assert torch.allclose(torch.tensor(score.top_logprobs), top, rtol=0, atol=TOLERANCE)


def logit_errors(answers: list[Answer], exact: Reference, peer: Reference) -> tuple[float, float]:
    """Our RMS logit error against `exact`, and `peer`'s. Answers must score every token id."""
    scores = [score for answer in answers for score in answer.prompt_scores + answer.scores]
    values = torch.tensor([score.top_logprobs for score in scores])
    ours = values.scatter(1, torch.tensor([score.top_ids for score in scores]), values)
    truth, theirs = (torch.cat([model.logprobs(a) for a in answers]) for model in (exact, peer))
    # Logprobs are logits less a constant a row, which a variance leaves out.
    return tuple((found - truth).var(-1).mean().sqrt().item() for found in (ours, theirs))
