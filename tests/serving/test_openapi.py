"""Our OpenAPI document, and requests that schemathesis makes up from it."""

import json
import os

import hypothesis
import pytest
import requests
import schemathesis
from hypothesis import strategies
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from headrace.api.openai.pooling import ROUTES as POOLING_ROUTES
from headrace.serving.openapi import openapi_document
from tests.checkpoints import CHAT_TEMPLATE, write_checkpoint, write_tokenizer
from tests.models.pooling.tiny import write_model, write_wordpiece
from tests.serving.fixtures import KEY, NAME, PATIENCE, serving
from tests.serving.test_server import app_without_engine

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "6"))  # for each route; raise it for a deep search
CHECKS = [not_a_server_error, checks.content_type_conformance, checks.response_schema_conformance]
DOCUMENT = openapi_document(app_without_engine(), keyed=True)
ROUTES = [(path, method) for path, methods in DOCUMENT["paths"].items() for method in methods]
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
SOUND_BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [5]},
}
# The other pooling routes are these under more names, but for /classify, whose body is a part of
# that of /pooling.
POOLING_BODIES = {
    "/v1/embeddings": {"input": "a"},
    "/pooling": {"input": "a"},
    "/score": {"queries": "a", "documents": "b"},
    "/rerank": {"query": "a", "documents": ["b"]},
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A real engine and tokenizer, with a context that keeps every answer short."""
    folder = write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("small")))
    with serving(folder, str(folder), "--kv-cache-memory-bytes", str(2**26)) as server:
        yield server


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("embedder"))
    write_wordpiece(folder, chat_template=CHAT_TEMPLATE)
    with serving(folder, str(folder)) as server:
        yield server


@pytest.fixture(scope="module")
def schema():
    """A record that holds itself is cut off there, as making up such trees takes many seconds."""
    records = {
        name: json.loads(
            json.dumps(record).replace(f'"$ref": "#/components/schemas/{name}"', '"type": "object"')
        )
        for name, record in DOCUMENT["components"]["schemas"].items()
    }
    components = DOCUMENT["components"] | {"schemas": records}
    return schemathesis.openapi.from_dict(DOCUMENT | {"components": components})


def test_the_document_is_served_and_is_valid(small):
    assert small.http.get("/openapi.json").json() == DOCUMENT
    schemathesis.openapi.from_dict(DOCUMENT).validate()
    assert [
        path for path, method in ROUTES if "security" not in DOCUMENT["paths"][path][method]
    ] == ["/health", "/ready"]


OF_OTHER_MODELS = {*POOLING_ROUTES, "/v1/audio/transcriptions", "/v1/audio/translations"}


@pytest.mark.parametrize(("path", "method"), [r for r in ROUTES if r[0] not in OF_OTHER_MODELS])
def test_no_request_gets_a_500(small, schema, path, method):
    body = SOUND_BODIES.get(path)
    check_route(small, schema[path][method], body, {"stream": True})


@pytest.mark.parametrize("path", POOLING_BODIES)
def test_no_pooling_request_gets_a_500(embedder, schema, path):
    check_route(embedder, schema[path]["post"], POOLING_BODIES[path], {"dimensions": 2})


def check_route(server, operation, sound_body, sound_option):
    method = operation.method.lower()
    modes = list(GenerationMode) if method == "post" else [GenerationMode.POSITIVE]
    cases = strategies.one_of([operation.as_strategy(mode) for mode in modes])
    session = requests.Session()
    session.trust_env = False

    def send(case):
        headers = {"Authorization": f"Bearer {KEY}"}
        response = case.call(server.url, session, headers, timeout=PATIENCE)
        case.validate_response(response, checks=CHECKS)
        assert b'"server_error"' not in response.content  # which a stream sends with a 200
        return response.status_code

    @hypothesis.seed(4)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def fuzz(case):
        send(case)
        # The first fault hides the others, so each field is also tried in a body that is sound.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            send(sound({name: value}))

    def sound(fields):
        body = {"model": NAME} | sound_body | fields
        return operation.Case(body=body, media_type="application/json")

    with session:
        assert method != "post" or send(sound({})) == send(sound(sound_option)) == 200
        fuzz()
    assert "Traceback" not in server.log
