"""The soak's requests. Each is a function of its seed, and says what a right answer holds."""

import json
import random
import string
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES, GRPC = "/v1/responses", "/v1/messages", "Generate"
STANDING, PASSING = ("a0", "a1"), ("a2", "a3", "a4")  # adapters; the latter come and go
STAGES = ("connected", "mid-head", "mid-body", "sent", "waiting", "first-byte", "mid-answer")
FLOOD_CLIENTS = 64
WRONG_VALUES = (None, True, -1, 0, 1e308, 2**70, "", "\ud800", "x" * 300, [], [[]], [None], {})
WRONG_VALUES += ([-1], [2**40], [""], {"type": "?"}, [{"type": "?"}], {"-1": 1}, 0.5, 1e-320)


@dataclass
class Call:
    kind: str
    route: str
    body: Json | bytes
    manner: str = "prompt"  # or "slow", or the one of STAGES at which the client leaves
    refusals: tuple[int, ...] = ()  # the statuses that it may get
    must_refuse: bool = False
    keys: list[str] | None = None  # of the JSON object that a finished answer is
    scored: int | None = None  # positions in its prompt logprobs


@dataclass
class Traffic:
    vocab: int
    context: int
    pool: int  # tokens
    answer: int  # the longest usual one
    adapters: bool
    grpc: bool

    def usual(self, source: random.Random) -> Call:
        weights = {self._completion: 26, self._chat: 14, self._response: 7, self._message: 7}
        weights |= {self._shaped: 10, self._tools: 5, self._scored: 5, self._bad: 9}
        weights |= {self._mutated: 9, self._errand: 3, self._reload: 2 * self.adapters}
        weights |= {self._rpc: 5 * self.grpc}
        call = source.choices([*weights], [*weights.values()])[0](source)
        if (chance := source.random()) < 0.18:
            call.manner = "slow" if chance < 0.04 else source.choice(STAGES)
        if isinstance(call.body, dict) and call.body.get("model") in PASSING:
            call.refusals += (404,)
        return call

    def full_context(self, source: random.Random) -> list[Call]:
        """The same kinds in every round, so that the peak of memory comes in the first."""
        calls = []
        for alternatives, manner in (20, "prompt"), (1, "slow"), (0, "prompt"), (5, "waiting"):
            body = {"prompt": self._tokens(source, self.context - 1), "max_tokens": 1}
            body |= {"prompt_logprobs": alternatives, "stream": manner == "slow"}
            calls.append(Call("full context", COMPLETIONS, body, manner, scored=self.context - 1))
        body = {"prompt": self._tokens(source, self.context), "max_tokens": 0}
        return [*calls, Call("full context", COMPLETIONS, body | {"echo": True, "logprobs": 1})]

    def flood(self, source: random.Random) -> list[Call]:
        """More prompts than the pool holds, whose answers then outgrow what is left of it."""
        length = min(max(self.pool // FLOOD_CLIENTS, 200), self.context // 2)
        body = {"max_tokens": max(length // 32, 64), "ignore_eos": True}
        return [
            Call("flood", COMPLETIONS, body | {"prompt": self._tokens(source, length)})
            for _ in range(self.pool * 9 // 8 // length + 1)
        ]

    def _tokens(self, source: random.Random, count: int) -> list[int]:
        return source.choices(range(3, self.vocab), k=count)

    def _prompt(self, source: random.Random) -> list[int]:
        """Some share a prefix, and some repeat themselves, which gives the drafter matches."""
        tokens = self._tokens(source, min(1 + int(source.expovariate(1 / self.answer)), 400))
        if source.random() < 0.3:
            tokens = self._tokens(random.Random(source.randrange(4)), 4 * self.answer) + tokens
        return (tokens * source.choice([1, 1, 3]))[: self.context // 2]

    def _text(self, source: random.Random) -> str:
        letters = string.ascii_lowercase + '     \n"é水🌊'
        return "".join(source.choices(letters, k=source.randint(1, 2 * self.answer))) + "?"

    def _turns(self, source: random.Random) -> list[Json]:
        roles = ["user", "assistant", "user"][: source.choice([1, 1, 3])]
        return [{"role": role, "content": self._text(source)} for role in roles]

    def _basics(self, source: random.Random, limit: str = "max_tokens") -> Json:
        tuned = self.adapters and source.random() < 0.15
        return {
            "model": source.choice(STANDING + PASSING) if tuned else "base",
            "stream": source.random() < 0.5,
            "temperature": source.choice([0, 0, 0.7, 1]),
            limit: source.randint(1, self.answer),
        }

    def _sampling(self, source: random.Random) -> Json:
        options = {
            "n": source.randint(2, 4),
            "seed": source.randrange(2**31),
            "top_k": source.randint(1, 50),
            "top_p": 0.9,
            "min_p": 0.05,
            "presence_penalty": 0.5,
            "repetition_penalty": 1.2,
            "logit_bias": {str(token): 5 for token in self._tokens(source, 3)},
            "stop": ["e", "th", "水"],
            "min_tokens": 1,
            "priority": source.randint(-1, 1),
            "cache_salt": str(source.randrange(2**31)),
            "allowed_token_ids": self._tokens(source, 3),
        }
        chosen = {name: value for name, value in options.items() if source.random() < 0.12}
        body = self._basics(source) | chosen
        return body | {"temperature": 1} if "n" in body else body

    def _schema(self, source: random.Random) -> Json:
        """One in four has never been seen, so that a cache of grammars would grow for ever."""
        name = f"k{source.randrange(2**31 if source.random() < 0.25 else 4)}"
        value = source.choice([{"type": "boolean"}, {"type": "string", "maxLength": 4}])
        closed = {"required": [name], "additionalProperties": False}
        return {"type": "object", "properties": {name: value}} | closed

    def _completion(self, source: random.Random) -> Call:
        prompt = source.choice([self._prompt, self._prompt, self._text])
        several = source.random() < 0.1
        body = {"prompt": [prompt(source) for _ in range(3)] if several else prompt(source)}
        if source.random() < 0.2:
            body |= {"logprobs": source.choice([0, 5, 20]), "echo": source.random() < 0.3}
        return Call("completion", COMPLETIONS, body | self._sampling(source))

    def _scored(self, source: random.Random) -> Call:
        body = {"prompt": (prompt := self._prompt(source)), "prompt_logprobs": source.randint(0, 5)}
        return Call("scored", COMPLETIONS, body | self._sampling(source), scored=len(prompt))

    def _chat(self, source: random.Random) -> Call:
        body = {"messages": self._turns(source)} | self._sampling(source)
        if source.random() < 0.2:
            body |= {"logprobs": True, "top_logprobs": source.randint(0, 20)}
        return Call("chat", CHAT, body)

    def _response(self, source: random.Random) -> Call:
        body = {"input": self._turns(source), "store": source.random() < 0.5}
        return Call("response", RESPONSES, body | self._basics(source, "max_output_tokens"))

    def _message(self, source: random.Random) -> Call:
        body = {"messages": self._turns(source), "system": self._text(source)}
        return Call("message", MESSAGES, body | self._basics(source))

    def _shaped(self, source: random.Random) -> Call:
        body = {"messages": self._turns(source)} | self._basics(source) | {"max_tokens": 48}
        if source.random() < 0.3:
            form = source.choice([{"regex": "[a-f]{2,9}"}, {"choice": ["weir", "sluice"]}])
            return Call("schema", CHAT, body | {"structured_outputs": form})
        body |= {"structured_outputs": {"json": (schema := self._schema(source))}}
        body |= {"n": 2, "temperature": 1} if source.random() < 0.2 else {}
        return Call("schema", CHAT, body, keys=schema["required"])

    def _tools(self, source: random.Random) -> Call:
        schema, forced = self._schema(source), source.random() < 0.7
        tool = {"name": "f", "parameters": schema}
        if (route := source.choice([CHAT, RESPONSES, MESSAGES])) == CHAT:
            body = {"messages": self._turns(source), "max_tokens": 64}
            body |= {"tools": [{"type": "function", "function": tool}]}
        elif route == RESPONSES:
            body = {"input": self._text(source), "max_output_tokens": 64}
            body |= {"tools": [{"type": "function"} | tool]}
        else:
            body = {"messages": self._turns(source), "max_tokens": 64}
            body |= {"tools": [{"name": "f", "input_schema": schema}]}
        if forced:
            body["tool_choice"] = {"type": "any"} if route == MESSAGES else "required"
        limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
        return Call("tools", route, self._basics(source, limit) | body)

    def _bad(self, source: random.Random) -> Call:
        good = {"prompt": "a", "max_tokens": 1}
        faults = [
            {"prompt": [5] * (self.context + 1)},
            {"prompt": [self.vocab + 7]},
            {"prompt": []},
            {"max_tokens": self.context + 1},
            {"temperature": -1},
            {"n": 10**6},
            {"logprobs": 10**4},
            {"model": "nobody"},
            {"use_beam_search": True},
            {"structured_outputs": {"regex": "("}},
            {"structured_outputs": {"json": {"type": "?"}}},
        ]
        route, body = COMPLETIONS, good | source.choice(faults)
        if source.random() < 0.4:
            route = source.choice([COMPLETIONS, CHAT, RESPONSES, MESSAGES, "/v1/nowhere"])
            torn = json.dumps(good).encode()[: source.randrange(12)]
            body = source.choice([torn, b"[]", b"\xff\xfe", b"[" * 5000, b'{"messages": 1}'])
        return Call("bad", route, body, refusals=(400, 404), must_refuse=True)

    def _mutated(self, source: random.Random) -> Call:
        """A good request with one value, at any depth, replaced. It may still be good."""
        makers = self._completion, self._chat, self._response, self._message, self._tools
        call = source.choice([*makers, self._shaped])(source)
        holder: Any = call.body
        key = source.choice([name for name in holder if not name.startswith("max_")])
        while holder[key] and isinstance(holder[key], dict | list) and source.random() < 0.7:
            holder = holder[key]
            key = source.choice([*holder] if isinstance(holder, dict) else range(len(holder)))
        holder[key] = source.choice(WRONG_VALUES)
        return Call("mutated", call.route, call.body, refusals=(400, 404))

    def _errand(self, source: random.Random) -> Call:
        bodies = {
            "/tokenize": {"prompt": self._text(source)},
            "/detokenize": {"tokens": self._prompt(source)},
            "/v1/messages/count_tokens": {"model": "base", "messages": self._turns(source)},
        }
        return Call("errand", *source.choice([*bodies.items()]))

    def _reload(self, source: random.Random) -> Call:
        body = {"lora_name": source.choice(PASSING)}
        if source.random() < 0.3:
            return Call("adapter", "/v1/unload_lora_adapter", body, refusals=(404,))
        body |= {"lora_path": source.choice(PASSING), "load_inplace": True}
        return Call("adapter", "/v1/load_lora_adapter", body)

    def _rpc(self, source: random.Random) -> Call:
        basics, wrong = self._basics(source), source.random() < 0.1
        params = {"max_tokens": basics["max_tokens"], "n": source.randint(1, 2), "logprobs": 2}
        params |= {"temperature": -1 if wrong else 1}
        body = {"model": basics["model"], "text": self._text(source), "sampling_params": params}
        return Call("grpc", GRPC, body, refusals=(400,) * wrong, must_refuse=wrong)
