"""The .proto's messages, to and from the front end's types.

Their classes exist only at run time, so what is read is `Any` and what is written starts as a dict.
"""

from typing import Any

from google.protobuf.message_factory import GetMessageClass

from headrace.api.faults import check_objects
from headrace.api.grpc.schema import inference_service
from headrace.errors import RequestError
from headrace.frontend.chat.request import ChatRequest
from headrace.frontend.gate import Job
from headrace.frontend.outputs import CompletionOutput, Logprobs, RequestOutput
from headrace.frontend.params import SamplingParams
from headrace.frontend.pooling.params import PoolingParams, Reading, checked

Fields = dict[str, Any]


def read_params(message: Any) -> SamplingParams:
    """The fields have the same names on both sides, and the gate checks their values."""
    given: Fields = {"max_tokens": None, **_given(message)}
    if "structured_outputs" in given:
        form = given["structured_outputs"] = _given(message.structured_outputs)
        if "choice" in form:
            form["choice"] = list(form["choice"].options)
    return SamplingParams(**given)


def _given(message: Any) -> Fields:
    return {field.name: value for field, value in message.ListFields()}


def read_chat(message: Any) -> ChatRequest:
    check_objects(len(message.messages), "messages")
    turns = [{"role": turn.role, "content": turn.content} for turn in message.messages]
    return ChatRequest(messages=turns, params=SamplingParams())


def read_embed(message: Any) -> tuple[list[str | list[int]], PoolingParams, Reading]:
    if not all(each.WhichOneof("content") for each in message.inputs):
        raise RequestError("Each of inputs needs text or token_ids.", "inputs")
    inputs = [
        each.text if each.HasField("text") else list(each.token_ids.ids) for each in message.inputs
    ]
    given = _given(message)
    given.pop("inputs", None)  # of the rest, each record takes the fields that it has
    return inputs, checked(PoolingParams, given), checked(Reading, given)


class ResponseWriter:
    """Writes the responses of one Generate call."""

    def __init__(self, job: Job) -> None:
        self._params = job.params
        method = inference_service().methods_by_name["Generate"]
        self._message_class = GetMessageClass(method.output_type)
        self._generated = 0
        self._prompt_scored = False

    def scored(self, output: RequestOutput) -> int:
        """How many prompt tokens' logprobs its response will have."""
        return 0 if self._prompt_scored else len(output.prompt_logprobs or ())

    def write(self, output: RequestOutput) -> bytes:
        self._generated += sum(len(delta.token_ids) for delta in output.outputs)
        response: Fields = {
            "deltas": list(map(self._delta, output.outputs)),
            "usage": {
                "prompt_tokens": len(output.prompt_token_ids),
                "cached_tokens": output.num_cached_tokens,
                "completion_tokens": self._generated,
            },
        }
        if self.scored(output):
            self._prompt_scored = True
            response["prompt_logprobs"] = (
                _position(each, self._params.prompt_logprobs)
                for each in filter(None, output.prompt_logprobs or ())
            )
        return self._message_class(**response).SerializeToString()

    def _delta(self, delta: CompletionOutput) -> Fields:
        stop = "stop_string" if isinstance(delta.stop_reason, str) else "stop_token_id"
        return {
            "index": delta.index,
            "text": delta.text,
            "token_ids": delta.token_ids,
            "logprobs": [_position(each, self._params.logprobs) for each in delta.logprobs or ()],
            "finish_reason": f"FINISH_REASON_{(delta.finish_reason or 'unspecified').upper()}",
            stop: delta.stop_reason,
        }


def _position(scores: Logprobs, alternatives: int | None) -> Fields:
    entries: list[Fields] = [
        {"token_id": token, "logprob": each.logprob, "rank": each.rank, "text": each.decoded_token}
        for token, each in scores.items()
    ]
    likeliest = sorted(entries, key=lambda entry: entry["rank"])[:alternatives]
    return {"token": entries[0], "top": likeliest}
