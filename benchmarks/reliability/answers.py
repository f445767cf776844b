"""Whether what came back is a whole answer or a clear refusal."""

from collections import defaultdict

import msgspec
from reliability.traffic import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Call, Json

LAST_EVENTS = {"message_stop", "response.completed", "response.incomplete"}


class WrongAnswerError(Exception):
    pass


def require(holds: object, problem: str) -> None:
    if not holds:
        raise WrongAnswerError(problem)


def judge(call: Call, status: int, headers: dict[str, str], data: bytes) -> str:
    """Returns how the call ended, if it ended well. `headers` has its names in lower case."""
    if status != 200:
        busy = status in (429, 503) and "retry-after" in headers
        require(busy or status in call.refusals, f"status {status}: {data[:300]!r}")
        require(msgspec.json.decode(data)["error"]["message"], "a refusal with no message")
        return "pushed back" if busy else "refused"
    require(not call.must_refuse, "a bad request was answered")
    if call.route not in (COMPLETIONS, CHAT, RESPONSES, MESSAGES):
        return "answered"
    streamed = headers["content-type"].startswith("text/event-stream")
    lines = [line[6:] for line in data.split(b"\n") if line.startswith(b"data: ")]
    events = [msgspec.json.decode(e) for e in (lines if streamed else [data]) if e != b"[DONE]"]
    for event in events:
        require(not event.get("error"), f"it broke off: {event.get('error')}")
    if call.route in (COMPLETIONS, CHAT):
        require(not streamed or lines[-1] == b"[DONE]", "the stream has no end")
        _check_choices(call, events)
    elif streamed:
        require(events[-1]["type"] in LAST_EVENTS, f"the stream ends with {events[-1]}")
    else:
        ended = events[0].get("stop_reason") or events[0]["status"] in ("completed", "incomplete")
        require(ended, "the answer has no end")
    return "answered"


def _check_choices(call: Call, events: list[Json]) -> None:
    assert isinstance(call.body, dict)
    texts, endings, scored = defaultdict[int, str](str), [], set()
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("message") or choice.get("delta") or {}
        texts[choice["index"]] += message.get("content") or ""
        if choice["finish_reason"]:
            endings.append((choice["index"], choice["finish_reason"]))
        if choice.get("prompt_logprobs"):
            scored.add(len(choice["prompt_logprobs"]))
    prompt = call.body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1
    wanted = [*range(prompts * (call.body.get("n") or 1))]
    require(sorted(index for index, _ in endings) == wanted, f"the choices ended as {endings}")
    require(call.scored is None or scored == {call.scored}, f"{scored} positions were scored")
    for index, reason in endings:
        require(reason in ("stop", "length", "tool_calls"), f"a choice ended with {reason}")
        if call.keys and reason == "stop":
            found = msgspec.json.decode(texts[index])
            require([*found] == call.keys, f"{found} does not fit the schema")
