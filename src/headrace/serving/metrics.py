"""A model's metrics under vLLM's names, so that its dashboards and autoscalers work unchanged."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from prometheus_client.core import Metric

from headrace.frontend.dispatcher import Dispatcher
from headrace.frontend.gate import Job
from headrace.frontend.outputs import RequestOutput
from headrace.protocol.lora import Adapter
from headrace.serving.monitoring.course import Answer, Course
from headrace.serving.monitoring.engine_metrics import engine_metrics
from headrace.serving.monitoring.families import Families
from headrace.serving.monitoring.histogram import ANSWERS, SECONDS, TOKENS, Histogram

HISTOGRAMS = {
    "time_to_first_token_seconds": (SECONDS, "From arrival to the first token."),
    "inter_token_latency_seconds": (SECONDS, "From one token to the next."),
    "e2e_request_latency_seconds": (SECONDS, "From arrival to the last token."),
    "request_queue_time_seconds": (SECONDS, "From reaching the scheduler to having a slot."),
    "request_prefill_time_seconds": (SECONDS, "From having a slot to the first token."),
    "request_decode_time_seconds": (SECONDS, "From the first token to the last."),
    "request_inference_time_seconds": (SECONDS, "Prefill and decode together."),
    "request_time_per_output_token_seconds": (SECONDS, "An answer's mean time between tokens."),
    "request_prompt_tokens": (TOKENS, "The length of a prompt."),
    "request_generation_tokens": (TOKENS, "The length of an answer."),
    "request_max_num_generation_tokens": (TOKENS, "The length of a request's longest answer."),
    "request_params_max_tokens": (TOKENS, "A request's max_tokens."),
    "request_params_n": (ANSWERS, "A request's n."),
}


class Metrics:
    """Written and read on the event loop alone. Each of a request's n answers counts as one."""

    def __init__(
        self,
        model_name: str,
        dispatcher: Dispatcher | None,
        ended: Callable[[Course], None] = lambda course: None,
    ) -> None:
        self._model_name, self.dispatcher, self._ended = model_name, dispatcher, ended
        self.adapters: Mapping[str, Adapter] = {}  # by name
        self._prompt_tokens = self._generated_tokens = 0
        self._endings = Counter({"stop": 0, "length": 0, "abort": 0, "error": 0})
        self._histograms = {name: Histogram(bounds) for name, (bounds, _) in HISTOGRAMS.items()}
        self._open: set[Course] = set()

    @contextmanager
    def observe(self, job: Job, arrived: float) -> Iterator[Callable[[RequestOutput], None]]:
        course = Course(self._model_name, self._adapter_of(job), job, arrived)
        answers, between_tokens = course.answers, self._histograms["inter_token_latency_seconds"]

        def record(output: RequestOutput) -> None:
            now = time.monotonic()
            if not answers:
                course.prompt_tokens = len(output.prompt_token_ids)
                self._prompt_tokens += course.prompt_tokens
            course.cached_tokens = output.num_cached_tokens
            for delta in output.outputs:
                count = len(delta.token_ids)
                if not (answer := answers.get(delta.index)):
                    answer = answers[delta.index] = Answer(now, now, delta.timing)
                    self._count_beginning(course, answer)
                elif count:
                    between_tokens.add((now - answer.last) / count, count)
                self._generated_tokens += count
                answer.tokens += count
                answer.last = now
                if delta.finish_reason:
                    answer.ending = delta.finish_reason
                    self._count_ending(course, answer, delta.index)

        self._open.add(course)
        try:
            yield record
        except Exception:  # a client that leaves cancels its task, which is not an Exception
            course.cut_short = "error"
            raise
        finally:
            course.ended = time.monotonic()
            self._open.remove(course)
            self._count_job(course)
            self._ended(course)

    def collect(self) -> Iterator[Metric]:
        new = Families(self._model_name)
        yield new.gauge("headrace:model_loaded", "0 while it is stopped.", bool(self.dispatcher))
        if self.dispatcher:
            yield from engine_metrics(self.dispatcher, new)
            if self.dispatcher.config.enable_lora:
                yield self._adapters_in_use(new, self.dispatcher.config.max_loras)
        yield new.counter(
            "vllm:prompt_tokens", "Prompt tokens, cached or not.", self._prompt_tokens
        )
        yield new.counter("vllm:generation_tokens", "Tokens generated.", self._generated_tokens)
        yield new.counters(
            "vllm:request_success", "Answers that have ended.", "finished_reason", self._endings
        )
        for name, (_, text) in HISTOGRAMS.items():
            yield new.histogram(f"vllm:{name}", text, self._histograms[name])

    def _add(self, name: str, value: float) -> None:
        self._histograms[name].add(value)

    def _count_beginning(self, course: Course, answer: Answer) -> None:
        self._add("time_to_first_token_seconds", answer.first - course.arrived)
        if answer.timing:
            self._add("request_queue_time_seconds", answer.timing.queue)
            self._add("request_prefill_time_seconds", answer.timing.prefill)

    def _count_ending(self, course: Course, answer: Answer, index: int) -> None:
        assert answer.ending
        self._endings[answer.ending] += 1
        self._add("e2e_request_latency_seconds", answer.last - course.arrived)
        self._add("request_prompt_tokens", len(course.job.requests[index].prompt))
        self._add("request_generation_tokens", answer.tokens)
        if answer.timing:
            self._add("request_decode_time_seconds", answer.decode)
            self._add("request_inference_time_seconds", answer.timing.prefill + answer.decode)
        if answer.tokens > 1:
            self._add("request_time_per_output_token_seconds", answer.decode / (answer.tokens - 1))

    def _count_job(self, course: Course) -> None:
        requests, answers = course.job.requests, course.answers.values()
        self._endings[course.cut_short] += len(requests) - sum(1 for a in answers if a.ending)
        if answers and not requests[0].pooling:
            self._add("request_params_n", len(requests))
            self._add("request_params_max_tokens", requests[0].max_tokens)
            self._add("request_max_num_generation_tokens", max(a.tokens for a in answers))

    def _adapter_of(self, job: Job) -> str | None:
        if not (adapter := job.requests[0].adapter if job.requests else None):
            return None
        return next((name for name, each in self.adapters.items() if each is adapter), None)

    def _adapters_in_use(self, new: Families, places: int) -> Metric:
        """Gateways route by it, and take the series with the largest value as the latest."""

        def names(begun: bool) -> str:
            used = {c.adapter for c in self._open if c.adapter and bool(c.answers) == begun}
            return ",".join(sorted(used))

        return new.gauge(
            "vllm:lora_requests_info",
            "The adapters of open requests, in labels. The value is the time.",
            time.time(),
            max_lora=str(places),
            running_lora_adapters=names(begun=True),
            waiting_lora_adapters=names(begun=False),
        )
