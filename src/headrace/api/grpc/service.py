"""The methods of headrace.v1.Inference, and the status that each kind of error gets."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from headrace import __version__
from headrace.api.backend import Backend, Lender
from headrace.api.faults import (
    MODEL_NOT_FOUND,
    OVERLOADED,
    RATE_LIMITED,
    UNAVAILABLE,
    PushedBack,
    TimedOut,
    shortened,
    wire_names,
)
from headrace.api.grpc.messages import Fields, ResponseWriter, read_chat, read_embed, read_params
from headrace.api.grpc.schema import inference_service
from headrace.api.pooling import check_inputs
from headrace.api.tenancy.visit import current_visit
from headrace.api.threads import in_thread, written
from headrace.errors import EngineError, RequestError
from headrace.frontend.chat.prepare import chat_prompt
from headrace.frontend.gate import Job
from headrace.frontend.outputs import RequestOutput
from headrace.frontend.tokenizing import detokenize, tokenize

Method = Callable[[Backend, Any, Any], Awaitable[Fields | None]]
"""Takes the model, a request and the call's context. One that streams writes bytes there."""

ID_IN_USE = "request_id_in_use"
STATUS_OF_CODE: dict[str | None, grpc.StatusCode] = {
    MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    ID_IN_USE: grpc.StatusCode.ALREADY_EXISTS,
    RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OVERLOADED: grpc.StatusCode.UNAVAILABLE,
    UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


class Inference:
    """Whatever tokenizes or compiles a grammar runs in a thread, to hold up no other call."""

    def __init__(self, models: Lender) -> None:
        self._models = models
        self._running: set[str] = set()

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Method] = {
            "Generate": self._generate,
            "Embed": self._embed,
            "Tokenize": self._tokenize,
            "Detokenize": self._detokenize,
            "GetModelInfo": self._model_info,
        }
        service = inference_service()
        handlers = {each.name: self._bind(each, methods.get(each.name)) for each in service.methods}
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _bind(self, declared: Any, method: Method | None) -> Any:
        """Abort needs no model, and so has no `method`."""
        request_class = GetMessageClass(declared.input_type)
        response_class = GetMessageClass(declared.output_type)
        is_work = declared.name not in ("Abort", "GetModelInfo")

        async def call(data: bytes, context: Any) -> Fields | None:
            visit, trailers, backend = current_visit(), [], None
            try:
                with visit if is_work else nullcontext():
                    visit.hold(visit.limits.body_bytes, len(data))
                    request = request_class.FromString(data)
                    if method is None:
                        return {"found": self._models.abort(_run_name(request.request_id))}
                    async with self._models.lend(request.model) as backend:
                        if request.model or is_work:
                            backend.check_model(request.model)
                        return await method(backend, request, context)
            except DecodeError:
                status = grpc.StatusCode.INVALID_ARGUMENT
                message = f"The request is not a {declared.input_type.full_name}."
            except RequestError as error:
                status = STATUS_OF_CODE.get(error.code, grpc.StatusCode.INVALID_ARGUMENT)
                message = str(error)
                if isinstance(error, PushedBack):  # the second is what gRPC's own retries read
                    trailers.append(("retry-after", str(error.retry_after)))
                    trailers.append(("grpc-retry-pushback-ms", str(1000 * error.retry_after)))
            except TimedOut as error:
                status, message = grpc.StatusCode.DEADLINE_EXCEEDED, str(error)
            except EngineError as error:
                stopped = backend and backend.dispatcher.engine.failure
                status = grpc.StatusCode.UNAVAILABLE if stopped else grpc.StatusCode.INTERNAL
                message = str(error)
            return await context.abort(status, shortened(message), tuple(trailers))

        def serialize(fields: Fields) -> bytes:
            return response_class(**fields).SerializeToString()

        if declared.server_streaming:
            return grpc.unary_stream_rpc_method_handler(call)
        return grpc.unary_unary_rpc_method_handler(call, response_serializer=serialize)

    async def _generate(self, backend: Backend, request: Any, context: Any) -> None:
        """At a deadline or a cancellation gRPC cancels this task, which aborts the job."""
        arrived = time.monotonic()
        backend.check_alive()
        backend = backend.serving(request.model)
        may_compile = request.sampling_params.HasField("structured_outputs")
        job = await in_thread(lambda: self._check(backend, request), may_compile)
        (visit := current_visit()).expect(len(job.requests))
        name, writer = _run_name(request.request_id or uuid.uuid4().hex), ResponseWriter(job)
        if name in self._running:
            message = f"A request with the request_id {request.request_id!r} is running."
            raise RequestError(message, "request_id", ID_IN_USE)

        async def deliver(position: int, output: RequestOutput) -> None:
            response = await written(partial(writer.write, output), writer.scored(output))
            try:
                async with asyncio.timeout(visit.limits.client_timeout):
                    await context.write(response)
            except TimeoutError:
                raise TimedOut("The client stopped reading its answer.") from None
            except (grpc.aio.InternalError, asyncio.InvalidStateError):
                backend.abort(name)  # the client left in mid-write, which is no fault

        self._running.add(name)
        try:
            await backend.run(name, [job], arrived, deliver)
        finally:
            self._running.remove(name)

    def _check(self, backend: Backend, request: Any) -> Job:
        match kind := request.WhichOneof("prompt"):
            case "text":
                prompt = {"prompt": request.text}
            case "token_ids":
                prompt = {"prompt_token_ids": list(request.token_ids.ids)}
            case "chat":
                prompt = chat_prompt(backend.dispatcher.gate, read_chat(request.chat))
            case _:
                raise RequestError("prompt is missing. Set text, token_ids or chat.", "prompt")
        prompt["cache_salt"] = request.cache_salt
        params = read_params(request.sampling_params)
        with wire_names({"prompt": kind}):
            return backend.dispatcher.gate.check(prompt, params, request.priority, must_fit=True)

    async def _embed(self, backend: Backend, request: Any, context: Any) -> Fields:
        arrived = time.monotonic()
        backend.check_alive()
        gate = backend.dispatcher.pooling
        with wire_names({"input": "inputs"}):
            job = await in_thread(lambda: check_inputs(gate, "embed", *read_embed(request)))
        current_visit().expect(len(job.inputs))
        results = await backend.pool(job, arrived)
        vectors = await in_thread(lambda: [{"values": each.data.tolist()} for each in results])
        cached = sum(each.cached_tokens for each in results)
        usage = {"prompt_tokens": job.token_count, "cached_tokens": cached}
        return {"embeddings": vectors, "usage": usage}

    async def _tokenize(self, backend: Backend, request: Any, context: Any) -> Fields:
        if (kind := request.WhichOneof("prompt")) is None:
            raise RequestError("prompt is missing. Set text or chat.", "prompt")
        prompt = request.text if kind == "text" else read_chat(request.chat)
        special = request.add_special_tokens if request.HasField("add_special_tokens") else None
        return {
            "token_ids": await in_thread(lambda: tokenize(backend.dispatcher.gate, prompt, special))
        }

    async def _detokenize(self, backend: Backend, request: Any, context: Any) -> Fields:
        ids = list(request.token_ids)
        return {
            "text": await in_thread(lambda: detokenize(backend.dispatcher.gate, ids, "token_ids"))
        }

    async def _model_info(self, backend: Backend, request: Any, context: Any) -> Fields:
        dispatcher = backend.dispatcher
        return {
            "names": backend.offered,
            "max_model_len": dispatcher.capacity.max_model_len,
            "vocab_size": dispatcher.vocab_size,
            "has_tokenizer": dispatcher.tokenizer is not None,
            "version": __version__,
        }


def _run_name(request_id: str) -> str:
    """Keeps Abort away from the requests of the other APIs, and of other tenants."""
    return f"grpc-{current_visit().tenant.name}/{request_id}"
