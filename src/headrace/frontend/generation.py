"""Turns the engine's updates for one request into deltas of text, tokens and logprobs."""

from collections.abc import Callable
from typing import Any

from headrace.frontend.detokenizer import Detokenizer, StopScanner
from headrace.frontend.gate import Job
from headrace.frontend.logprobs import PromptLogprobs, logprobs_of
from headrace.frontend.outputs import CompletionOutput, RequestOutput, fold
from headrace.frontend.tokenizer import Tokenizer
from headrace.protocol.request import Update

NOT_NUMBERS = (
    "The model's logits were not numbers, or left no token to choose. "
    "If the dtype is float16, try bfloat16 or float32."
)


class Generation:
    """One request in progress. Deltas gather here, folded together, until a reader takes them."""

    def __init__(self, request_id: str, job: Job, tokenizer: Tokenizer | None) -> None:
        self.job = job
        self.error: str | None = None
        self.notify: Callable[[], None] = lambda: None
        self._output = RequestOutput(request_id, job.text, job.requests[0].prompt)
        self._tokenizer = tokenizer if job.params.detokenize else None
        self._answers = [_Answer(job, self._tokenizer) for _ in job.requests]
        self._unfinished = set(range(len(job.requests)))
        self._unread: dict[int, CompletionOutput] = {}

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def readable(self) -> bool:
        return bool(self._unread) or self.error is not None

    @property
    def unread_tokens(self) -> int:
        return sum(len(delta.token_ids) for delta in self._unread.values())

    def take(self) -> RequestOutput:
        """What is new since the last call."""
        deltas = [self._unread.pop(index) for index in sorted(self._unread)]
        head = self._output  # spelled out, since `replace` would cost each token a microsecond
        return RequestOutput(
            head.request_id,
            head.prompt,
            head.prompt_token_ids,
            head.prompt_logprobs,
            deltas,
            self.finished,
            head.num_cached_tokens,
        )

    def apply(self, index: int, update: Update) -> bool:
        """Take in an update of answer `index`. Returns whether that answer has ended."""
        if update.finish == "error":
            self.fail(update.error or NOT_NUMBERS)
            return True
        if index == 0 and update.cached_tokens:
            self._output.num_cached_tokens = update.cached_tokens
        if update.prompt_scores is not None:
            # The servers only read it. `LLM` and `AsyncLLM` make it a list for their callers.
            prompt = self._output.prompt_token_ids
            scored: Any = PromptLogprobs(prompt, update.prompt_scores, self._tokenizer)
            self._output.prompt_logprobs = scored

        answer = self._answers[index]
        delta = answer.advance(index, update)
        if update.scores is not None:
            kept = list(zip(delta.token_ids, update.scores, strict=False))
            delta.logprobs = [logprobs_of(token, score, self._tokenizer) for token, score in kept]
            answer.logprob += sum(score.logprob for _, score in kept)
            delta.cumulative_logprob = answer.logprob
        if index in self._unread:
            fold(self._unread[index], delta)
        else:
            self._unread[index] = delta
        if delta.finish_reason:
            self._unfinished.discard(index)
        self.notify()
        return delta.finish_reason is not None

    def fail(self, message: str) -> None:
        self.error = message
        for index in self._unfinished:
            self._unread.setdefault(index, CompletionOutput(index)).finish_reason = "error"
        self._unfinished.clear()
        self.notify()


class _Answer:
    """The text of one of the `n` answers, and its stop strings."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None) -> None:
        params = self._params = job.params
        prompt, skip = job.requests[0].prompt, params.skip_special_tokens
        kept = job.kept_tokens
        self._detokenizer = Detokenizer(tokenizer, prompt, skip, kept) if tokenizer else None
        self._scanner = StopScanner(params.stop_strings, params.include_stop_str_in_output)
        self._length = 0
        self.logprob = 0.0

    def advance(self, index: int, update: Update) -> CompletionOutput:
        delta = CompletionOutput(index, "", update.tokens, finish_reason=update.finish)
        delta.timing, spoken = update.timing, update.tokens
        if update.finish == "stop":
            if spoken[-1] in (self._params.stop_token_ids or ()):
                delta.stop_reason = spoken[-1]
            if not self._params.include_stop_str_in_output:
                spoken = spoken[:-1]
        if self._detokenizer is None:
            return delta

        stop = None
        for count, token in enumerate(spoken, 1):
            self._length += 1
            if stop := self._write(self._detokenizer.push(token), delta):
                delta.token_ids = spoken[:count]
                break
        if update.finish and not stop:
            stop = self._write(self._detokenizer.flush(), delta)
            delta.text += self._scanner.held
        if stop:
            delta.finish_reason, delta.stop_reason = "stop", stop
        return delta

    def _write(self, text: str, delta: CompletionOutput) -> str | None:
        """Add what is safe to show of `text`. Returns the stop string that it completes, if any."""
        safe, stop = self._scanner.push(text, self._length >= self._params.min_tokens)
        delta.text += safe
        return stop
