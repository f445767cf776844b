"""The chart and the Compose files, as their own tools read them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from headrace.cli.flags import parse
from headrace.cli.serve import Flags
from headrace.serving.auth import OPEN_PATHS

DEPLOY = Path(__file__).parents[2] / "deploy"
LEAST = ["--set", "image=headrace:cpu,model=org/name"]
MOST = [
    *LEAST,
    "--set=gpus=2,apiKeySecret=key,modelsClaim=models,cacheClaim=cache,drainSeconds=120",
    "--set=service.grpcPort=50051,serviceMonitor.enabled=true,resources.limits.memory=64Gi",
    "--set=args={--max-model-len,4096},env[0].name=A,env[0].value=b",
]
SECRETS = {"HEADRACE_API_KEY": "sesame", "GRAFANA_PASSWORD": "other"}


def run(program, *arguments, **variables):
    if not shutil.which(program):
        pytest.skip(f"{program} is missing: see make test-deploy")
    environment = {name: os.environ[name] for name in ("PATH", "HOME")} | variables
    return subprocess.run(
        [program, *arguments], cwd=DEPLOY, env=environment, capture_output=True, text=True
    )


def output(*command, **variables):
    done = run(*command, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def flags_of(command):
    assert command[0] == "serve"
    return parse("serve", Flags, command[1:])


def rendered(values):
    output("helm", "lint", "--strict", "helm/headrace", *values)
    found = yaml.safe_load_all(output("helm", "template", "llm", "helm/headrace", *values))
    return {each["kind"]: each["spec"] for each in found}


@pytest.mark.parametrize("values", [LEAST, MOST])
def test_a_pod_can_be_probed_and_reached_and_has_time_to_drain(values):
    specs = rendered(values)
    template = specs["Deployment"]["template"]
    pod, (container,) = template["spec"], template["spec"]["containers"]
    server = flags_of(container["args"]).server
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    assert [probe["path"] for probe in probes] == ["/health", "/health", "/ready"]
    assert {probe["path"] for probe in probes} <= OPEN_PATHS
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert (ports["http"], ports.get("grpc")) == (server.port, server.grpc_port)
    assert {port["targetPort"] for port in specs["Service"]["ports"]} == set(ports)
    assert specs["Service"]["selector"] == template["metadata"]["labels"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= pause + server.shutdown_timeout + 5
    assert {m["name"] for m in container["volumeMounts"]} == {v["name"] for v in pod["volumes"]}


def test_the_charts_values_reach_the_pod():
    specs = rendered(MOST)
    (container,) = specs["Deployment"]["template"]["spec"]["containers"]
    flags = flags_of(container["args"])
    assert (flags.engine.model, flags.engine.max_model_len) == ("org/name", 4096)
    assert container["resources"] == {"limits": {"memory": "64Gi", "nvidia.com/gpu": 2}}
    secret = specs["ServiceMonitor"]["endpoints"][0]["authorization"]["credentials"]
    assert {"name": "HEADRACE_API_KEY", "valueFrom": {"secretKeyRef": secret}} in container["env"]
    assert flags.server.api_key is None


def test_the_chart_names_a_missing_value():
    assert "Set model" in run("helm", "template", "helm/headrace", "--set=image=a").stderr


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.cuda.yaml"]])
def test_compose_mounts_what_exists_and_opens_only_loopback(files):
    command = ["docker-compose", *(f"--file={name}" for name in files), "config", "--format=json"]
    services = json.loads(output(*command, **SECRETS))["services"]
    assert flags_of(services["headrace"]["command"]).server.api_key is None
    assert services["headrace"]["environment"]["HEADRACE_API_KEY"] == "sesame"
    build = services["headrace"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
    assert "choose a key" in run(*command, GRAFANA_PASSWORD="other").stderr
