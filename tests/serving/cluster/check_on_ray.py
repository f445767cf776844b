"""The application on two Ray nodes. It is slow, so only `make cluster` runs it."""

import ipaddress
import json
import os
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve

from headrace.engine.ranks.crew import WORKER
from headrace.serving.cluster import build_app
from tests.checkpoints import SMALL_ENGINE, random_prompts, write_checkpoint
from tests.engine.ranks.cluster import ray_cluster
from tests.frontend.test_lifetime import wait_until_gone
from tests.matching import Reference
from tests.serving.fixtures import KEY, NAME, PATIENCE, wait_for

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(autouse=True)
def workers_find_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))


@contextmanager
def served(cluster, **settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hook = {"worker_process_setup_hook": "tests.serving.cluster.loopback.confine"}
    ray.init(cluster.address, runtime_env=hook)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        serve.run(build_app(settings))
        options = {"headers": {"x-api-key": KEY}, "timeout": PATIENCE, "trust_env": False}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client:
            yield client
    finally:
        ray.shutdown()


def running(module):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if module in process.cmdline() else []
    return found


def outward_sockets():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for each in process.net_connections():
                address = ipaddress.ip_address(each.laddr.ip)
                if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                    yield process.cmdline()[:3], each.laddr


def by_replica(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {each.labels["ray_replica"]: each.value for each in samples if each.name == name}


def test_two_nodes_serve_two_split_replicas_and_lose_no_request_with_one(tmp_path):
    reference, prompts = Reference(write_checkpoint(tmp_path)), random_prompts(*[40] * 12)
    settings = SMALL_ENGINE | {"model": str(tmp_path), "device": "cpu", "dtype": "float32"}
    settings |= {"skip_tokenizer_init": True, "api_key": KEY, "served_model_name": [NAME]}
    settings |= {"tensor_parallel_size": 2, "autoscaling_config": {"min_replicas": 2}}
    with ray_cluster(2, 2) as cluster, served(cluster, **settings) as client:
        assert not list(outward_sockets())
        engines = running("headrace.engine")
        assert len(running(WORKER)) == 4 and len({e.parent().ppid() for e in engines}) == 2

        def ask(prompt, length=8, **fields):
            body = GREEDY | {"prompt": prompt, "max_tokens": length} | fields
            return client.post("/v1/completions", json=body)

        def is_right(prompt, tokens):
            best = reference.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :].argmax(-1)
            return tokens == best.tolist()

        for prompt in prompts[:6]:
            tokens = ask(prompt).json()["choices"][0]["token_ids"]
            events = re.findall(r"data: (\{.*)", ask(prompt, stream=True).text)
            streamed = [t for each in events for t in json.loads(each)["choices"][0]["token_ids"]]
            assert is_right(prompt, tokens) and streamed == tokens
        assert sum(by_replica(client, "vllm:prefix_cache_hits_total").values()) == 6 * 32
        assert ask([]).status_code == 400
        assert client.get("/v1/models", headers={"x-api-key": "wrong"}).status_code == 401

        endless = GREEDY | {"prompt": [5], "max_tokens": 200, "n": 100, "stream": True}
        with client.stream("POST", "/v1/completions", json=endless) as reply:
            next(reply.iter_lines())
        wait_for(lambda: not any(by_replica(client, "headrace:replica_requests").values()))
        assert sum(by_replica(client, "vllm:generation_tokens_total").values()) < 10_000

        with ThreadPoolExecutor(len(prompts)) as clients:
            doomed = [engines[0], *engines[0].children()]
            replies = [clients.submit(ask, prompt, 150) for prompt in prompts]
            wait_for(lambda: all(by_replica(client, "headrace:replica_requests").values()))
            engines[0].parent().kill()
            for prompt, reply in zip(prompts, replies, strict=True):
                tokens = reply.result().json()["choices"][0]["token_ids"]
                assert len(tokens) == 150 and is_right(prompt, tokens)
        assert all(map(wait_until_gone, doomed))
        wait_for(lambda: len(running(WORKER)) == 4)  # Serve has replaced it


def test_load_adds_a_replica_whose_ranks_ray_places_and_quiet_takes_it_away(toy_model):
    scale = {"max_replicas": 2, "target_ongoing_requests": 1, "look_back_period_s": 2}
    scale |= {"upscale_delay_s": 0, "downscale_delay_s": 1, "metrics_interval_s": 0.5}
    settings = SMALL_ENGINE | {"model": toy_model[0], "load_format": "dummy", "device": "cpu"}
    settings |= {"skip_tokenizer_init": True, "distributed_executor_backend": "ray"}
    settings |= {"autoscaling_config": scale, "data_parallel_routing": "round-robin"}
    settings |= {"kv_cache_memory_bytes": 2**26}
    endless = {"prompt": [5], "max_tokens": 90_000, "ignore_eos": True, "stream": True}
    with ray_cluster(1, 1) as cluster, served(cluster, **settings) as client:
        assert len(running(WORKER)) == 1
        with ExitStack() as streams:
            for _ in range(3):
                streams.enter_context(client.stream("POST", "/v1/completions", json=endless))
            wait_for(lambda: time.sleep(1) or len(by_replica(client, "headrace:replica_up")) == 2)
            assert len(running(WORKER)) == 2 and not list(outward_sockets())
            for _ in range(4):
                assert client.post("/v1/completions", json={"prompt": [5]}).status_code == 200
            assert all(by_replica(client, "vllm:generation_tokens_total").values())
        wait_for(lambda: time.sleep(1) or len(running(WORKER)) == 1)
