"""A model's engines, with the requests that are open on them."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from headrace.config.engine import EngineConfig
from headrace.config.speculation import check_speculation
from headrace.engine.client import EngineClient
from headrace.engine.fleet.fleet import Fleet
from headrace.errors import RequestError
from headrace.frontend.gate import Gate, Job, read_end_tokens
from headrace.frontend.generation import Generation
from headrace.frontend.grammar import chosen_backend
from headrace.frontend.lora import AdapterGate
from headrace.frontend.media.images import Images
from headrace.frontend.pooling.gate import NOT_POOLING, NoGeneration, PoolingGate
from headrace.frontend.pooling.job import Pooled, PoolingJob
from headrace.frontend.speech.gate import SpeechGate
from headrace.frontend.template_setting import chosen_template
from headrace.frontend.tokenizer import LEGACY_FILES, Tokenizer
from headrace.log import configure_logging
from headrace.models.files import METADATA, TOKENIZER, fetch, read_model_config
from headrace.models.gguf.source import fetch_model
from headrace.models.pooling.recipe import read_recipe
from headrace.models.speech.spec import is_speech
from headrace.protocol.messages import Load, Vocabulary
from headrace.protocol.request import Update

logger = logging.getLogger(__name__)

SERVER_RESTARTS = 5  # elsewhere a caller is there to make a new engine, and needs the device free


class Dispatcher:
    """Sends requests and routes their updates. It has no thread: its owner calls `pump`."""

    def __init__(self, config: EngineConfig, restarts: int = 0) -> None:
        """`restarts` holds unless `config` has `max_engine_restarts`."""
        configure_logging(config.log_level, config.log_format)
        self.config = config
        template = chosen_template(config)
        chosen_backend(config)  # a fault in it is better found before the model loads
        check_speculation(config)
        if config.max_engine_restarts is not None:
            restarts = config.max_engine_restarts
        self.engine = Fleet(config, restarts, EngineClient)
        try:
            own_tokenizer = not (config.tokenizer or config.skip_tokenizer_init)
            names = METADATA + TOKENIZER * own_tokenizer
            folder = fetch_model(config, names)
            # Read first, since its errors say more than the tokenizer's would.
            speech = is_speech(read_model_config(folder, config.hf_overrides))
            recipe = read_recipe(config, folder)
            self.engine.start(folder)
            self.tokenizer = (
                None if config.skip_tokenizer_init else _load_tokenizer(config, folder, template)
            )
            if self.tokenizer and not recipe:  # now, while this process would only wait
                ends = read_end_tokens(config, folder, self.tokenizer)
                self.engine.learn(Vocabulary(*self.tokenizer.serialize(), ends))
            images = Images(config, folder, self.tokenizer)
            ready = self.engine.wait_until_ready()
            gate = NoGeneration if recipe else SpeechGate if speech else Gate
            self.gate = gate(config, folder, self.tokenizer, ready, images)
            self._pooling = PoolingGate(config, recipe, self.gate, ready) if recipe else None
        except BaseException:
            self.engine.close()
            raise
        self.capacity, self.vocab_size = ready.capacity, ready.vocab_size
        self.adapters = AdapterGate(config, ready.adaptable)
        # By engine id, with the index of the answer or the input.
        self._open: dict[int, tuple[Generation | Pooled, int]] = {}

    @property
    def load(self) -> Load:
        return self.engine.load

    @property
    def pooling(self) -> PoolingGate:
        """Raises `RequestError` if the model generates."""
        if self._pooling is None:
            raise RequestError(NOT_POOLING, "model")
        return self._pooling

    def submit(self, jobs: Iterable[tuple[str, Job]]) -> list[Generation]:
        generations = [Generation(name, job, self.tokenizer) for name, job in jobs]
        self._start(generations)
        return generations

    def submit_pooling(self, job: PoolingJob) -> Pooled:
        self._start([pooled := Pooled(job)])
        return pooled

    def abort(self, generations: Iterable[Generation | Pooled]) -> None:
        """End whatever of these is unfinished, and have the engine free its pages."""
        ids = [r.id for each in generations for r in each.job.requests if r.id in self._open]
        for request_id in ids:
            generation, index = self._open.pop(request_id)
            if not generation.finished:
                generation.apply(index, Update(request_id, [], "abort"))
        self.engine.abort(ids)

    def pump(self, wait: bool = True) -> None:
        """Pass on what the engines say. Once all have gone for good, all requests fail."""
        self._route(self.engine.receive(wait))
        if self.engine.failure:
            self._fail_all(self.engine.failure)

    def close(self) -> None:
        self.engine.close()
        self.gate.close()
        self._fail_all(self.engine.failure or "")

    def _start(self, runs: Sequence[Generation | Pooled]) -> None:
        requests = [request for run in runs for request in run.job.requests]
        try:
            refused = self.engine.submit(requests)
        except BaseException:
            self.engine.abort(request.id for request in requests)
            raise
        for run in runs:
            for index, request in enumerate(run.job.requests):
                self._open[request.id] = run, index
        self._route(refused)

    def _route(self, updates: list[Update]) -> None:
        for update in updates:
            if not (found := self._open.get(update.id)):
                continue  # it was aborted while this update was on its way
            run, index = found
            try:
                if not run.apply(index, update):
                    continue
            except Exception as error:  # the updates behind it are other requests'
                logger.exception("An answer could not be read")
                run.fail(f"The answer could not be read ({type(error).__name__}). See the log.")
            del self._open[update.id]
            if update.finish is None:  # a stop string, of which the engine knows nothing
                self.engine.abort([update.id])
            if run.error:
                self.abort([run])

    def _fail_all(self, message: str) -> None:
        while self._open:
            self._open.popitem()[1][0].fail(message)


def _load_tokenizer(config: EngineConfig, model_folder: Path, template: str | None) -> Tokenizer:
    source, revision, folder = config.model, config.revision, model_folder
    if config.tokenizer:
        source, revision = config.tokenizer, None
        folder = fetch(source, TOKENIZER, revision, config.download_dir)
    if not (folder / "tokenizer.json").exists():
        folder = fetch(source, TOKENIZER + LEGACY_FILES, revision, config.download_dir)
    return Tokenizer(folder, template)
