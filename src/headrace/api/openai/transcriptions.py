"""The routes that turn a recording into text."""

import time
import uuid
from dataclasses import replace
from functools import cache
from typing import IO, TYPE_CHECKING, Any

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from headrace.api import sse
from headrace.api.backend import Backend
from headrace.api.http import while_connected
from headrace.api.openai.errors import error_body, error_response, refusal
from headrace.api.openai.transcription_form import TranscriptionForm, read_form
from headrace.api.openai.transcripts import joined, transcript
from headrace.config.server import ServerConfig
from headrace.errors import EngineError, RequestError
from headrace.frontend.gate import Job
from headrace.frontend.outputs import CompletionOutput, RequestOutput, fold
from headrace.frontend.speech.gate import NOT_SPEECH, SpeechGate
from headrace.frontend.speech.segments import Segment

if TYPE_CHECKING:  # NumPy and FFmpeg would slow the start of every other kind of server
    from headrace.frontend.speech.transcriber import Room


def transcription_routes(backend: Backend, config: ServerConfig) -> APIRouter:
    router = APIRouter(prefix="/v1/audio")

    @cache
    def room() -> "Room":
        from headrace.frontend.speech.transcriber import Room

        return Room(backend.dispatcher.capacity.max_num_seqs)

    async def answer(request: Request, translate: bool) -> Response:
        gate = backend.dispatcher.gate
        try:
            if not isinstance(gate, SpeechGate):
                raise RequestError(NOT_SPEECH, "model")
            form, file = await read_form(request, config.max_audio_bytes)
            try:
                return _Reply(backend, gate, form, file, translate, config, room())
            except BaseException:
                file.close()
                raise
        except (RequestError, EngineError) as error:
            return _failure(backend, error)

    @router.post("/transcriptions")
    async def transcriptions(request: Request) -> Response:
        return await answer(request, translate=False)

    @router.post("/translations")
    async def translations(request: Request) -> Response:
        return await answer(request, translate=True)

    return router


def _failure(backend: Backend, error: RequestError | EngineError) -> Response:
    if isinstance(error, EngineError):
        return error_response(backend.status_of(error), str(error))
    return refusal(error)


class _Reply(Response):
    """A stream begins with its first text, so that a file that cannot be read still gets a 400."""

    def __init__(
        self,
        backend: Backend,
        gate: SpeechGate,
        form: TranscriptionForm,
        file: IO[bytes],
        translate: bool,
        config: ServerConfig,
        room: "Room",
    ) -> None:
        from headrace.frontend.speech.transcriber import Transcription

        super().__init__()
        backend.check_model(form.model)
        backend.check_alive()
        order = gate.order(form.language, form.prompt, translate, form.timed, form.sampling)
        self._work = Transcription(gate, order, file, config.max_audio_seconds, room, self._run)
        self._backend, self._form, self._translate = backend, form, translate
        self._segments: list[Segment] = []
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(receive, self._answer(scope, receive, send))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def deliver(segments: list[Segment]) -> None:
            delta = "".join(each.text for each in segments) if self._segments else joined(segments)
            self._segments += segments
            if self._form.stream:
                await self._send_event(send, {"type": "transcript.text.delta", "delta": delta})

        try:
            language, seconds = await self._work.run(deliver)
        except (RequestError, EngineError) as error:
            if not self._streaming:
                return await _failure(self._backend, error)(scope, receive, send)
            last = error_body(500, str(error))
            if isinstance(error, RequestError):
                last = error_body(400, str(error), error.param)
        else:
            if not self._form.stream:
                whole = transcript(self._form, self._segments, language, seconds, self._translate)
                return await whole(scope, receive, send)
            last = {"type": "transcript.text.done", "text": joined(self._segments)}
        await self._send_event(send, last)
        await sse.end(send, b"data: [DONE]\n\n")

    async def _send_event(self, send: Send, event: dict[str, Any]) -> None:
        if not self._streaming:
            self._streaming = True
            await sse.begin(send)
        await sse.write(send, sse.event(event))

    async def _run(self, job: Job) -> RequestOutput:
        answer, whole = CompletionOutput(0), RequestOutput("", None, [])

        async def gather(position: int, output: RequestOutput) -> None:
            nonlocal whole
            fold(answer, *output.outputs)
            whole = output

        await self._backend.run(f"audio-{uuid.uuid4().hex}", [job], time.monotonic(), gather)
        return replace(whole, outputs=[answer])
