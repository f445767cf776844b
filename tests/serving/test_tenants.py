"""One real server with a keys file, over TLS, with gRPC and at the debug level."""

import hashlib
import json
import re
import socket
import ssl
import subprocess
from types import SimpleNamespace

import anthropic
import grpc
import httpx
import openai
import pytest
from google.protobuf.message_factory import GetMessageClass

from headrace.api.grpc.schema import inference_service
from headrace.config.server import ServerConfig
from headrace.serving.app import build_app
from tests.serving.fixtures import KEY, NAME, PATIENCE, serving, wait_for
from tests.serving.scripted import write_model

SERVICE, ORIGIN, QUEUE = inference_service(), "https://app.example.com", 24
TENANTS = {
    "ann": {},
    "bob": {"keys": ["sha256:" + hashlib.sha256(b"key-of-bob").hexdigest()]},
    "counted": {},
    "elsewhere": {"models": ["other-*"]},
    "rated": {"requests_per_minute": 1},
    "metered": {"tokens_per_day": 20},
    "single": {"max_concurrent_requests": 1},
}
# With a small window, little has to be written before a reader that has stalled is noticed.
CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
SHORT = {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 90_000, "stream": True}
MESSAGE = {"model": NAME, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}


def key(tenant):
    return {"authorization": f"Bearer key-of-{tenant}"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    write_model(folder)
    config = json.loads((folder / "config.json").read_text()) | {
        "vocab_size": 262,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 100_000,
        "rms_norm_eps": 1e-5,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tenants = [{"name": name, "keys": [f"key-of-{name}"]} | own for name, own in TENANTS.items()]
    (folder / "keys.json").write_text(json.dumps({"version": 1, "tenants": tenants}))
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    certify += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
    flags = f"""{folder} --load-format dummy --kv-cache-memory-bytes {2**26} --grpc-port 0
        --keys-file {folder}/keys.json --max-num-queued-reqs {QUEUE} --client-timeout 1
        --ssl-certfile {folder}/cert.pem --ssl-keyfile {folder}/key.pem --log-level debug
        --allowed-origins ["{ORIGIN}"]"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(folder / "cert.pem"))
        with serving(folder, *flags.split()) as server:
            server.trust = ssl.create_default_context(cafile=folder / "cert.pem")
            address = wait_for(lambda: re.search(r"gRPC on (\S+)\n", server.log))[1]
            credentials = grpc.ssl_channel_credentials((folder / "cert.pem").read_bytes())
            options = {"verify": server.trust, "timeout": PATIENCE, "trust_env": False}
            with (
                httpx.Client(base_url=server.url, **options) as server.tls,
                grpc.secure_channel(address, credentials, CHANNEL) as server.channel,
            ):
                yield server
            assert not re.search(f"key-of-|{KEY}|Hello|secret", server.log)


def complete(server, tenant, **fields):
    return server.tls.post("/v1/completions", json=SHORT | fields, headers=key(tenant))


def endless(server, tenant, **fields):
    return server.tls.stream("POST", "/v1/completions", json=ENDLESS | fields, headers=key(tenant))


def usage(server, tenant):
    return server.tls.get("/usage", headers=key(tenant)).json()


def rpc(server, tenant, name, **fields):
    method = SERVICE.methods_by_name[name]
    kind = server.channel.unary_stream if method.server_streaming else server.channel.unary_unary
    call = kind(
        f"/{SERVICE.full_name}/{name}", None, GetMessageClass(method.output_type).FromString
    )
    request = GetMessageClass(method.input_type)(**fields).SerializeToString()
    return call(request, PATIENCE, [*key(tenant).items()] if tenant else [])


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    return caught.value


def connect(server, text):
    url, plain = httpx.URL(server.url), socket.socket()
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    plain.settimeout(PATIENCE)
    plain.connect((url.host, url.port))
    connection = server.trust.wrap_socket(plain, server_hostname=url.host)
    connection.sendall(text.encode())
    return connection


def head(tenant, length):
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nx-api-key: key-of-{tenant}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    )


def test_every_route_and_rpc_needs_a_key(shared, tmp_path):
    gate, config = SimpleNamespace(takes_images=False), SimpleNamespace(enable_lora=True)
    streams = SimpleNamespace(dispatcher=SimpleNamespace(gate=gate, config=config))
    app = build_app(
        ServerConfig(served_model_name=("m",), allowed_lora_path=str(tmp_path)), streams
    )
    paths = app.openapi()["paths"] | {"/no/such/route": ["get"], "/health/": ["get"]}
    assert len(paths) > 25
    verdicts = {}
    for path, methods in paths.items():
        for method in methods:
            bare, wrong, plain = (
                shared.tls.request(method, path, headers=headers).status_code
                for headers in ({}, key("nobody"), key("ann"))
            )
            assert bare == wrong and plain != 401
            verdicts[path] = "open" if bare != 401 else "admin" if plain == 403 else "keyed"
    assert {path: verdict for path, verdict in verdicts.items() if verdict != "keyed"} == {
        **dict.fromkeys(["/health", "/ready"], "open"),
        **dict.fromkeys(["/metrics", "/admin/usage"], "admin"),
        **dict.fromkeys(["/v1/load_lora_adapter", "/v1/unload_lora_adapter"], "admin"),
    }
    for name in SERVICE.methods_by_name:
        for tenant in None, "nobody":
            error = failure(lambda: rpc(shared, tenant, name))  # noqa: B023
            assert error.code() == grpc.StatusCode.UNAUTHENTICATED


def test_no_tenant_hits_in_anothers_cache(shared):
    def cached(tenant, **fields):
        reply = complete(shared, tenant, prompt="A secret. " * 30, **fields).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached("ann") == 0 < cached("ann")
    for salt in "ann", "ann/", "../ann/":
        assert cached("bob", cache_salt=salt) == 0
    asked = {"text": "A secret. " * 30, "sampling_params": {"max_tokens": 1}}
    hits = [
        next(rpc(shared, each, "Generate", **asked)).usage.cached_tokens for each in ("bob", "ann")
    ]
    assert hits[0] == 0 < hits[1]


def test_stored_responses_are_a_tenants_own(shared):
    body = {"input": "A secret. " * 300, "max_output_tokens": 16}  # long, so it is read in a thread
    made = shared.tls.post("/v1/responses", json=body, headers=key("ann")).json()["id"]
    for method in "GET", "DELETE":
        reply = shared.tls.request(method, f"/v1/responses/{made}", headers=key("bob"))
        assert reply.status_code == 404
    body["previous_response_id"] = made
    for tenant, status in ("bob", 400), ("ann", 200):
        reply = shared.tls.post("/v1/responses", json=body, headers=key(tenant))
        assert reply.status_code == status


def test_request_ids_are_a_tenants_own(shared):
    asked = {"request_id": "r", "text": "Hello"}
    call = rpc(shared, "ann", "Generate", **asked, sampling_params={"ignore_eos": True})
    next(call)
    assert list(rpc(shared, "bob", "Generate", **asked, sampling_params={"max_tokens": 1}))
    assert not rpc(shared, "bob", "Abort", request_id="r").found
    assert rpc(shared, "ann", "Abort", request_id="r").found
    call.cancel()


def test_a_model_that_is_not_a_tenants_does_not_exist(shared):
    assert shared.tls.get("/v1/models", headers=key("elsewhere")).json()["data"] == []
    assert not rpc(shared, "elsewhere", "GetModelInfo").names
    assert NAME not in complete(shared, "elsewhere").text
    for path in "/v1/completions", "/v1/messages", "/v1/responses", "/tokenize", "/v1/embeddings":
        for model in NAME, "":
            body = MESSAGE | {"model": model, "prompt": "Hello", "input": "Hello " * 999}
            assert shared.tls.post(path, json=body, headers=key("elsewhere")).status_code == 404
    assert shared.tls.get("/tokenizer_info", headers=key("elsewhere")).status_code == 404
    error = failure(lambda: rpc(shared, "elsewhere", "Generate", text="Hello"))
    assert error.code() == grpc.StatusCode.NOT_FOUND


def test_usage_agrees_with_the_answers(shared):
    told = [complete(shared, "counted", prompt="x" * 99, n=3).json()["usage"] for _ in range(2)]
    assert (own := usage(shared, "counted")) == {
        "name": "counted",
        "requests": 2,
        "refused_requests": 0,
        "open_requests": 0,
        "prompt_tokens": 198,
        "cached_tokens": told[1]["prompt_tokens_details"]["cached_tokens"],
        "completion_tokens": 12,
    }
    assert own in shared.tls.get("/admin/usage", headers={"x-api-key": KEY}).json()["tenants"]


def test_a_rate_limit_is_told_in_each_apis_own_way(shared):
    assert complete(shared, "rated").status_code == 200
    options = {"api_key": "key-of-rated", "max_retries": 0}
    with pytest.raises(openai.RateLimitError) as caught:
        shared.sdk.with_options(**options).chat.completions.create(**MESSAGE)
    assert caught.value.code == "rate_limit_exceeded"
    assert 1 <= int(caught.value.response.headers["retry-after"]) <= 60
    with anthropic.Anthropic(base_url=shared.url, **options) as sdk:
        with pytest.raises(anthropic.RateLimitError) as caught:
            sdk.messages.create(**MESSAGE)
        assert caught.value.body["error"]["type"] == "rate_limit_error"
    error = failure(lambda: rpc(shared, "rated", "Generate", text="Hello"))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert int(dict(error.trailing_metadata())["retry-after"]) >= 1
    assert usage(shared, "rated")["refused_requests"] == 3


def test_an_answer_may_overdraw_a_quota_which_lengthens_the_wait(shared):
    assert complete(shared, "metered", max_tokens=35).json()["usage"]["total_tokens"] == 40
    reply = complete(shared, "metered")
    assert reply.status_code == 429 and "tokens_per_day" in reply.text
    assert int(reply.headers["retry-after"]) > 86_400


def test_a_client_that_leaves_gives_its_place_back(shared):
    with endless(shared, "single"):
        assert complete(shared, "single").status_code == 429
    wait_for(lambda: complete(shared, "single").status_code == 200)


def test_a_full_queue_shuts_out_only_the_tenant_that_filled_it(shared):
    wait_for(lambda: not usage(shared, "ann")["open_requests"])
    with endless(shared, "ann", n=QUEUE - 2):
        late = complete(shared, "ann", n=3, stream=True)
        assert (late.status_code, late.json()["error"]["code"]) == (503, "server_overloaded")
        with endless(shared, "ann", n=2) as last:
            assert last.status_code == 200
            reply = shared.tls.post("/v1/messages", json=MESSAGE, headers=key("ann"))
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
            assert reply.json()["error"]["type"] == "overloaded_error"
            error = failure(lambda: rpc(shared, "ann", "Generate", text="Hello"))
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            assert complete(shared, "bob").status_code == 200
    wait_for(lambda: complete(shared, "ann", n=2 * QUEUE).status_code == 200)


def test_clients_that_stall_are_dropped_and_hold_up_nobody(shared):
    wait_for(lambda: not usage(shared, "ann")["open_requests"])
    body = json.dumps(
        ENDLESS | {"n": 2, "echo": True, "prompt": ["\0" * 999] * 700, "max_tokens": 1}
    )
    asked = {"max_tokens": 90_000, "ignore_eos": True, "n": 8, "logprobs": 20}
    unread = rpc(shared, "bob", "Generate", text="Hello", sampling_params=asked)
    next(unread)
    with (
        connect(shared, head("ann", len(body)) + body),
        connect(shared, head("single", 99) + "{") as in_body,
        connect(shared, "POST /v1/comp") as in_headers,
    ):
        assert complete(shared, "counted").status_code == 200
        assert b" 408 " in in_body.recv(99)
        assert not in_headers.recv(99)
        for tenant in "ann", "bob":
            wait_for(lambda: not usage(shared, tenant)["open_requests"])  # noqa: B023
    unread.cancel()


def test_a_body_that_is_declared_too_large_is_refused_unsent(shared):
    with connect(shared, head("ann", 2**26 + 1)) as connection:
        assert b" 413 " in connection.recv(99)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        (lambda: {"extra": [[]] * 2**20}, 413, "brackets"),
        (lambda: {"messages": [{}] * (2**16 + 1)}, 400, "messages may hold 65536"),
        (lambda: {"extra": json.loads("[" * 201 + "0" + "]" * 201)}, 400, "recursion limit"),
        (lambda: {"structured_outputs": {"regex": "a" * (2**22 + 1)}}, 400, "may have 4194304"),
    ],
)
def test_limits_on_one_request(shared, fields, status, words):
    reply = complete(shared, "ann", **fields())
    assert reply.status_code == status and words in reply.text


def test_only_an_allowed_origin_passes_a_preflight(shared):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    for origin, allowed in (ORIGIN, ORIGIN), ("https://other.example.com", None):
        reply = shared.tls.options("/v1/completions", headers=asking | {"origin": origin})
        assert reply.headers.get("access-control-allow-origin") == allowed
    refusal = shared.tls.get("/v1/models", headers={"origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, ORIGIN)
