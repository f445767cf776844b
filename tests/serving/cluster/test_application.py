"""What can be checked with no cluster. `make cluster` runs one."""

import asyncio
import json
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError
from starlette.requests import Request

from headrace.errors import StartupError
from headrace.serving.cluster import build_app, ingress
from headrace.serving.cluster.affinity import affinity_of
from headrace.serving.cluster.model import Part
from headrace.serving.cluster.router import AffinityRouter


def affinity(*texts, **fields):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
    return affinity_of(json.dumps({"messages": messages} | fields).encode())


def test_a_conversation_keeps_its_affinity_and_a_salt_or_an_adapter_changes_it():
    first = affinity("Be brief.", "Hi")
    marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    assert first == affinity("Be brief.", "Hi", "Hello.", "More") == affinity("Be brief.", marked)
    others = [affinity("Be brief.", "Hi", **{name: "x"}) for name in ("cache_salt", "model")]
    assert len({first, affinity("Be brief.", "Ho"), *others}) == 4


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b"{}", b'{"prompt":' + b"[" * 10**5])
def test_a_body_with_no_prompt_has_no_affinity(body):
    assert affinity_of(body) is None


def test_conversations_spread_keep_their_homes_and_avoid_a_crowd():
    class Id(str):
        unique_id = property(str)

    def homes(names, loads):
        replicas = [SimpleNamespace(replica_id=Id(n), max_ongoing_requests=128) for n in names]
        router = SimpleNamespace(replica_queue_len_cache=loads)

        async def choose(key):
            request = SimpleNamespace(kwargs={"affinity": key})
            return (await AffinityRouter.choose_replicas(router, replicas, request))[0][0]

        async def choose_all():
            return [(await choose(b"%d" % key)).replica_id for key in range(300)]

        return asyncio.run(choose_all())

    three, two = homes("abc", {}), homes("ba", {})
    assert min(Counter(three).values()) > 70
    assert all(before in (after, "c") for before, after in zip(three, two, strict=True))
    assert homes("abc", {"a": 40, "b": 50, "c": 51}) == two


class Parts:
    def __init__(self, items):
        self._items = list(items)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._items:
            raise StopAsyncIteration
        if isinstance(item := self._items.pop(0), Exception):
            raise item
        return item

    def cancel(self):
        pass


def relayed(*attempts, key=None):
    """The status and body that a client gets, if replicas answer so."""
    answers = map(Parts, attempts)
    method = SimpleNamespace(remote=lambda *_, **__: next(answers))
    model = SimpleNamespace(options=lambda stream: SimpleNamespace(answer=method))
    scope = dict.fromkeys(ingress.PASSED_ON, ()) | {"type": "http", "method": "POST", "path": "/"}

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def main():
        response = await ingress.Ingress(model, key)(Request(scope, receive))
        if not hasattr(response, "body_iterator"):
            return response.status_code, response.body
        return response.status_code, b"".join([each async for each in response.body_iterator])

    return asyncio.run(main())


def test_a_request_is_tried_again_only_until_something_is_sent(monkeypatch):
    monkeypatch.setattr(ingress, "PAUSES", (0, 0, 0))
    dead, good = [ActorDiedError()], [Part(b"a", 200), Part(b"b")]
    assert relayed(dead, [Part(b"stopped", 503)], good) == (200, b"ab")
    assert relayed([Part(b"bad", 500)], good) == (500, b"bad")
    assert relayed(dead, dead, dead, good)[0] == 503
    assert relayed(good, key="not given")[0] == 401
    with pytest.raises(ActorDiedError):
        relayed([Part(b"a", 200), *dead], good)


def test_a_replica_reserves_its_ranks_and_scales_as_asked():
    args = {"model": "m", "tensor_parallel_size": 4, "max_num_seqs": 100}
    args["autoscaling_config"] = {"max_replicas": 9}
    model = build_app(args)._bound_deployment.init_args[0]._bound_deployment
    scale = model._deployment_config.autoscaling_config
    assert (scale.min_replicas, scale.max_replicas, scale.target_ongoing_requests) == (1, 9, 50)
    assert model.ray_actor_options["num_gpus"] == 4


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ({"autoscaling_config": {"max_replica": 2}}, "Did you mean max_replicas"),
        ({"port": 1}, "port cannot be set"),
        ({"autoscaling_config": {"min_replicas": 3, "max_replicas": 2}}, "max_replicas"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size=0"),
    ],
)
def test_a_bad_argument_is_refused_by_name(args, says):
    with pytest.raises(StartupError, match=says):
        build_app({"model": "m"} | args)
