"""The dashboard's queries, and those that vLLM's dashboards make, put to a real Prometheus."""

import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.serving.fixtures import KEY, NAME, serving, wait_for

ROOT = Path(__file__).parents[2]
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
OURS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]

# The series that the three Grafana dashboards in vLLM's examples/observability read.
LATENCIES = ["e2e_request_latency", "time_to_first_token", "inter_token_latency"]
RATES = [
    *(f"{name}_seconds_{part}" for name in LATENCIES for part in ("bucket", "sum", "count")),
    *(f"request_{phase}_time_seconds_sum" for phase in ("queue", "prefill", "decode")),
    *(f"request_{kind}_tokens_bucket" for kind in ("prompt", "generation")),
    *(f"{name}_total" for name in ("prompt_tokens", "generation_tokens", "request_success")),
    "request_max_num_generation_tokens_sum",
    "iteration_tokens_total_count",
]
LEVELS = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
VLLMS = [
    *(f'sum(rate(vllm:{name}{{model_name="$model"}}[$__rate_interval])) > 0' for name in RATES),
    *(f'vllm:{name}{{model_name="$model"}}' for name in LEVELS),
]

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["prometheus", "promtool"])), reason="see make test-deploy"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, toy_model):
    # Left to tune itself it may stop drafting, and the acceptance rate is then 0 / 0.
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 2, "self_tuning": False})
    folder = tmp_path_factory.mktemp("scraped")
    with serving(folder, *toy_model, "--speculative-config", drafts) as running:
        yield running


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, server):
    """With Compose's configuration, but for where the server and its key are, and how often."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    (job,) = config["scrape_configs"]
    job["static_configs"][0]["targets"] = [server.url.removeprefix("http://")]
    job["authorization"]["credentials_file"] = str(folder / "key")
    (folder / "key").write_text(KEY)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    subprocess.run(["promtool", "check", "config", "prometheus.yml"], cwd=folder, check=True)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    process = subprocess.Popen(
        ["prometheus", *flags, f"--web.listen-address={address}"], cwd=folder
    )

    def ready():
        assert process.poll() is None
        with suppress(httpx.ConnectError):
            return client.get(f"http://{address}/-/ready").is_success

    try:
        with httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client:
            wait_for(ready)
            yield client
    finally:
        process.kill()
        process.wait()


def values(prometheus, query):
    query = query.replace("$model", NAME).replace("$__rate_interval", "5m")
    reply = prometheus.get("/query", params={"query": query}).raise_for_status()
    return [float(series["value"][1]) for series in reply.json()["data"]["result"]]


@pytest.fixture(scope="module")
def after_traffic(prometheus, server):
    def scraped():
        total = server.metric("generation_tokens_total")
        return values(prometheus, "vllm:generation_tokens_total") == [total]

    for _ in range(2):  # a rate takes two scrapes, and a route has no series until it is used
        fields = {"prompt": [5, 6] * 30, "max_tokens": 40, "allowed_token_ids": [5, 6]}
        server.http.post("/v1/completions", json=fields).raise_for_status()
        wait_for(scraped)
    return prometheus


def test_every_query_has_data(after_traffic):
    found = {query: values(after_traffic, query) for query in OURS + VLLMS}
    assert len(OURS) > 30
    assert [q for q, data in found.items() if not data or not all(map(math.isfinite, data))] == []


def test_the_dashboard_finds_the_models_name(after_traffic):
    query = DASHBOARD["templating"]["list"][-1]["query"]
    series, label = re.fullmatch(r"label_values\((.*), (.*)\)", query).groups()
    reply = after_traffic.get(f"/label/{label}/values", params={"match[]": series})
    assert reply.json()["data"] == [NAME]


def test_promtool_objects_only_to_the_style_of_the_names(server):
    """Which is vLLM's: it has colons, and a histogram whose name ends in _total."""
    scrape = server.http.get("/metrics").text
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=scrape, capture_output=True, text=True
    )
    known = r"should not contain ':'|^vllm:iteration_tokens_total non-counter"
    assert [line for line in done.stderr.splitlines() if not re.search(known, line)] == []
