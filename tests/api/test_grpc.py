"""A client generated from the packaged .proto, as a user would make it, against a real server."""

import importlib
import json
import math
import re
import signal
import socket
import sys
from contextlib import contextmanager

import grpc
import psutil
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_tools import protoc

from headrace import SamplingParams, __version__
from headrace.api.grpc.schema import PROTO
from headrace.api.threads import MANY_SCORED
from headrace.errors import StartupError
from headrace.serving.listener import reserve_for_grpc
from tests.checkpoints import VOCAB, write_checkpoint, write_tokenizer
from tests.serving.fixtures import KEY, NAME, PATIENCE, headrace, serving, wait_for
from tests.serving.scripted import scripted_serving

CONTEXT, SERVICE = 100_000, "headrace.v1.Inference"
KEYED = [("authorization", f"Bearer {KEY}")]
MESSAGES = [{"role": "user", "content": "the river"}]
ENDLESS = {"text": "the", "sampling_params": {"n": 2, "ignore_eos": True}}
Status = grpc.StatusCode


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    assert protoc.main(["protoc", f"-I{PROTO.parent}", *outputs, PROTO.name]) == 0
    own = descriptor_pool.DescriptorPool()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        # Other tests put the server's own copy of the schema in this process's default pool.
        patch.setattr(descriptor_pool, "Default", lambda: own)
        return [importlib.import_module(f"inference_{end}") for end in ("pb2", "pb2_grpc")]


class Client:
    def __init__(self, server, generated):
        self.server, (self.types, stubs) = server, generated
        address = wait_for(lambda: re.search(r"Serving gRPC on (\S+)\n", server.log))[1]
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._stub = stubs.InferenceStub(self.channel)

    def __call__(self, method, timeout=PATIENCE, metadata=KEYED, **fields):
        request = getattr(self.types, f"{method}Request")(**fields)
        return getattr(self._stub, method)(request, timeout=timeout, metadata=metadata)

    def finish(self, delta):
        return self.types.FinishReason.Name(delta.finish_reason).removeprefix("FINISH_REASON_")


@pytest.fixture(scope="module")
def rpc(tmp_path_factory, generated):
    folder = tmp_path_factory.mktemp("model")
    write_tokenizer(write_checkpoint(folder, max_position_embeddings=CONTEXT), "sentencepiece")
    flags = ["--grpc-port", "0", "--served-model-name", NAME, "other", "--dtype", "float32"]
    with serving(folder, str(folder), *flags, "--kv-cache-memory-bytes", str(2**28)) as server:
        client = Client(server, generated)
        with client.channel:
            yield client


@contextmanager
def fails(status, word=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == status and word in caught.value.details()
    assert len(caught.value.details()) < 600


def deltas_of(responses, index=0):
    return [delta for each in responses for delta in each.deltas if delta.index == index]


def test_a_stream_folds_to_what_http_answers(rpc):
    params = {"n": 2, "seed": 3, "max_tokens": 6, "ignore_eos": True, "top_k": 50}
    params |= {"logit_bias": {270: 2}, "logprobs": 2, "prompt_logprobs": 0}
    responses = list(rpc("Generate", text="the water", sampling_params=params))
    body = params | {"prompt": "the water", "return_token_ids": True}
    whole = rpc.server.http.post("/v1/completions", json=body).json()
    for choice in whole["choices"]:
        deltas = deltas_of(responses, choice["index"])
        assert "".join(delta.text for delta in deltas) == choice["text"]
        assert [token for delta in deltas for token in delta.token_ids] == choice["token_ids"]
        assert list(map(rpc.finish, deltas)) == ["UNSPECIFIED"] * (len(deltas) - 1) + ["LENGTH"]
        positions = [position for delta in deltas for position in delta.logprobs]
        expected = pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-3)
        assert [position.token.logprob for position in positions] == expected
        assert all([entry.rank for entry in position.top] == [1, 2] for position in positions)
    prompt = whole["choices"][0]["prompt_token_ids"]
    assert [p.token.token_id for each in responses for p in each.prompt_logprobs] == prompt[1:]
    usage = responses[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 12)


@pytest.mark.parametrize(("field", "prompt"), [("text", "the"), ("chat", {"messages": MESSAGES})])
def test_tokenize_gives_what_generate_reads(rpc, field, prompt):
    ids = rpc("Tokenize", **{field: prompt}).token_ids
    body = prompt if field == "chat" else {"prompt": prompt}
    assert ids == rpc.server.http.post("/tokenize", json=body).json()["tokens"]
    params = {"max_tokens": 1, "prompt_logprobs": 0}
    for given in ({field: prompt}, {"token_ids": {"ids": ids}}):
        (response,) = rpc("Generate", sampling_params=params, **given)
        assert [position.token.token_id for position in response.prompt_logprobs] == ids[1:]


def test_special_tokens_can_be_left_out_and_text_comes_back(rpc):
    bare = list(rpc("Tokenize", text="the 🙂", add_special_tokens=False).token_ids)
    assert rpc("Tokenize", text="the 🙂").token_ids == [1, *bare]
    assert rpc("Detokenize", token_ids=bare).text == "the 🙂"


def test_what_stopped_an_answer_is_named(rpc):
    (token,) = rpc("Tokenize", text="the", add_special_tokens=False).token_ids
    for stop, expected in [({"stop": ["he t"]}, "he t"), ({"stop_token_ids": [token]}, token)]:
        params = stop | {"logit_bias": {token: 100}}
        last = deltas_of(rpc("Generate", text="a", sampling_params=params))[-1]
        assert rpc.finish(last) == "STOP"
        assert getattr(last, last.WhichOneof("stop_reason")) == expected


@pytest.mark.parametrize(
    "form", [{"choice": {"options": ['"weir"']}}, {"json": json.dumps({"const": "weir"})}]
)
def test_an_answer_keeps_to_its_form(rpc, form):
    params = {"structured_outputs": form, "max_tokens": 50}
    deltas = deltas_of(rpc("Generate", text="a", sampling_params=params))
    assert json.loads("".join(delta.text for delta in deltas)) == "weir"


def test_tokens_can_be_allowed_and_words_banned(rpc):
    (the,) = rpc("Tokenize", text="the", add_special_tokens=False).token_ids

    def tokens(**fields):
        params = {"max_tokens": 3, "temperature": 0, "logit_bias": {the: 100, 70: 50}} | fields
        deltas = deltas_of(rpc("Generate", text="a", sampling_params=params))
        return [token for delta in deltas for token in delta.token_ids]

    assert tokens() == [the] * 3
    assert tokens(allowed_token_ids=[71]) == [71] * 3
    assert tokens(bad_words=["the"]) == [70] * 3


def test_a_prompt_can_be_cut_to_its_end(rpc):
    params = {"max_tokens": 1, "prompt_logprobs": 0, "truncate_prompt_tokens": 3}
    (response,) = rpc("Generate", token_ids={"ids": [5, 6, 7, 8, 9]}, sampling_params=params)
    assert response.usage.prompt_tokens == 3
    assert [position.token.token_id for position in response.prompt_logprobs] == [8, 9]


def test_a_long_prompt_is_scored_once(rpc):
    ids = [7 + at % 50 for at in range(MANY_SCORED + 1)]
    params = {"max_tokens": 4, "n": 2, "ignore_eos": True, "prompt_logprobs": 2}
    responses = list(rpc("Generate", token_ids={"ids": ids}, sampling_params=params))
    assert [p.token.token_id for each in responses for p in each.prompt_logprobs] == ids[1:]
    assert responses[-1].usage.completion_tokens == 8


def test_the_proto_names_only_parameters_that_exist(generated):
    declared = generated[0].SamplingParams.DESCRIPTOR.fields_by_name
    assert set(declared) <= set(SamplingParams.__struct_fields__)


def test_model_info(rpc):
    info = rpc("GetModelInfo", model="other")
    assert (info.names, info.max_model_len, info.vocab_size) == ([NAME, "other"], CONTEXT, VOCAB)
    assert info.has_tokenizer and info.version == __version__
    with fails(Status.NOT_FOUND, NAME):
        rpc("GetModelInfo", model="é" * 50_000)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "prompt"),
        ({"token_ids": {}}, "token_ids"),
        ({"token_ids": {"ids": [2**32 - 1]}}, "token_ids"),
        ({"chat": {}}, "messages"),
        ({"text": "a", "sampling_params": {"n": 0}}, "n is"),
        ({"text": "a", "sampling_params": {"allowed_token_ids": [VOCAB]}}, "allowed_token_ids"),
        ({"text": "a", "sampling_params": {"bad_words": [""]}}, "bad_words"),
        ({"text": "a", "sampling_params": {"truncate_prompt_tokens": 0}}, "truncate_prompt_tokens"),
        ({"text": "a", "sampling_params": {"temperature": math.nan}}, "temperature"),
        ({"text": "a", "sampling_params": {"max_tokens": CONTEXT}}, "max_tokens"),
        ({"text": "a", "sampling_params": {"structured_outputs": {}}}, "structured_outputs"),
    ],
)
def test_bad_input_is_refused_by_name(rpc, fields, named):
    with fails(Status.INVALID_ARGUMENT, named):
        list(rpc("Generate", **fields))


def test_other_methods_refuse_bad_input(rpc):
    with fails(Status.INVALID_ARGUMENT, "prompt"):
        rpc("Tokenize")
    with fails(Status.INVALID_ARGUMENT, "token_ids"):
        rpc("Detokenize", token_ids=[VOCAB])
    with fails(Status.INVALID_ARGUMENT, "TokenizeRequest"):
        rpc.channel.unary_unary(f"/{SERVICE}/Tokenize")(b"\xff", metadata=KEYED)


@contextmanager
def frees_two_answers(server):
    aborted = server.metric("request_success_total", finished_reason="abort")
    yield
    wait_for(lambda: server.metric("request_success_total", finished_reason="abort") == aborted + 2)
    wait_for(lambda: server.metric("num_requests_running") == 0)
    assert server.metric("kv_cache_usage_perc") == 0


def test_a_cancellation_frees_the_request_and_its_id(rpc):
    for _ in range(2):
        with frees_two_answers(rpc.server):
            stream = rpc("Generate", request_id="again", **ENDLESS)
            next(stream)
            assert rpc.server.metric("kv_cache_usage_perc") > 0
            stream.cancel()


def test_a_deadline_frees_the_request(rpc):
    with frees_two_answers(rpc.server), fails(Status.DEADLINE_EXCEEDED):
        list(rpc("Generate", timeout=2, **ENDLESS))


def test_abort_ends_a_stream_in_good_order(rpc):
    with frees_two_answers(rpc.server):
        stream = rpc("Generate", request_id="mine", **ENDLESS)
        next(stream)
        with fails(Status.ALREADY_EXISTS, "mine"):
            list(rpc("Generate", request_id="mine", **ENDLESS))
        assert not rpc("Abort").found and rpc("Abort", request_id="mine").found
        responses = list(stream)
    assert [rpc.finish(deltas_of(responses, index)[-1]) for index in (0, 1)] == ["ABORT"] * 2
    assert not rpc("Abort", request_id="mine").found


def test_a_deadline_that_falls_in_a_write_is_not_counted_as_an_error(rpc):
    for _ in range(20):
        with fails(Status.DEADLINE_EXCEEDED):
            list(rpc("Generate", timeout=0.05, **ENDLESS))
    rpc("GetModelInfo")
    wait_for(lambda: rpc.server.metric("num_requests_running") == 0)
    assert rpc.server.metric("request_success_total", finished_reason="error") == 0


@pytest.mark.parametrize("value", [None, KEY, f"Bearer {KEY}x", "Bearer "])
def test_the_key_guards_everything_but_health(rpc, value):
    metadata = [("authorization", value), ("trace-bin", b"\xff")] if value else []
    for method in rpc.types.DESCRIPTOR.services_by_name["Inference"].methods:
        with fails(Status.UNAUTHENTICATED):
            list(rpc(method.name, metadata=metadata))
    with fails(Status.UNAUTHENTICATED):
        ProtoReflectionDescriptorDatabase(rpc.channel).get_services()
    for service in ("", SERVICE):
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(rpc.channel).Check(request, metadata=metadata)
        assert answer.status == answer.SERVING


def test_reflection_describes_every_service(rpc):
    class AddKey(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, continuation, details, requests):
            return continuation(details._replace(metadata=KEYED), requests)

    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(rpc.channel, AddKey()))
    pool = descriptor_pool.DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert len(services) == 3 and "grpc.health.v1.Health" in services
    assert services[SERVICE].methods_by_name["Generate"].server_streaming


def test_a_server_that_drains_says_so_and_a_second_signal_ends_it(tmp_path, toy_model, generated):
    with serving(tmp_path, *toy_model, "--grpc-port", "0", "--shutdown-timeout", "600") as server:
        rpc = Client(server, generated)
        with rpc.channel:
            assert not rpc("GetModelInfo").has_tokenizer
            stream = rpc("Generate", token_ids={"ids": [1]})
            next(stream)
            watch = health_pb2_grpc.HealthStub(rpc.channel).Watch(health_pb2.HealthCheckRequest())
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
            server.process.send_signal(signal.SIGTERM)
            assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
            watch.cancel()
            with fails(Status.UNAVAILABLE, "stopping"):
                rpc("GetModelInfo")
            server.process.send_signal(signal.SIGTERM)
            with fails(Status.UNAVAILABLE, "closed"):
                list(stream)
            assert server.process.wait(PATIENCE) == 0


def test_a_drain_waits_for_a_call_whose_grammar_is_being_checked(tmp_path, generated):
    def choose(word):
        params = {"structured_outputs": {"regex": word}}
        return rpc("Generate", text="the", sampling_params=params)

    with scripted_serving(tmp_path, "--grpc-port", "0") as server:
        rpc = Client(server, generated)
        with rpc.channel:
            list(choose("left"))
            (trial,) = psutil.Process(server.process.pid).children()
            trial.suspend()
            stream = choose("right")
            wait_for(lambda: server.http.get("/usage").json()["open_requests"])
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: "to finish" in server.log or server.process.poll() is not None)
            trial.resume()
            assert rpc.finish(deltas_of(list(stream), 0)[-1]) == "STOP"
            assert server.process.wait(PATIENCE) == 0


def test_without_the_flag_grpc_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with scripted_serving(tmp_path) as server:
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "fastapi" in imported and not {"grpc", "google.protobuf"} & imported


def test_a_busy_port_is_found_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = headrace("serve", "./nowhere", "--port", 0, "--grpc-port", taken.getsockname()[1])
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "in use" in line and "--grpc-port" in line


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc_tools", None)
    with pytest.raises(StartupError, match=r"--grpc-port needs .* pip install '\.\[grpc\]'"):
        reserve_for_grpc("127.0.0.1", 0)
