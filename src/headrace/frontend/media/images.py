"""Turns a prompt and its images into tokens, and into the items that the engine encodes."""

import hashlib
import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.config.engine import EngineConfig
from headrace.errors import RequestError, StartupError
from headrace.frontend.media.parts import STAND_IN, Given, as_parts
from headrace.frontend.media.sources import BadImage, Sources
from headrace.frontend.template import Message
from headrace.frontend.tenancy import tenant_name
from headrace.frontend.tokenizer import Tokenizer
from headrace.models.files import read_model_config
from headrace.models.vision.families import FAMILIES, family_name
from headrace.models.vision.processor import (
    TOKEN,
    NoImages,
    Processed,
    Processor,
    open_processor,
)
from headrace.protocol.array import Array
from headrace.protocol.cache import Capacity
from headrace.protocol.request import Media

logger = logging.getLogger(__name__)

BAD_IMAGE = "invalid_image"  # the code of a refusal that leaving images out would mend
DEFAULT_LIMIT = 100
CACHE_BYTES = 256 * 2**20  # of processed files: a conversation sends all of its own every turn
DECODERS = 4  # at once. Each may hold several copies of the largest image

Key = tuple[str, bytes, bool]


class Placed(NamedTuple):
    """A prompt's tokens with its images laid out in them."""

    tokens: list[int]
    media: tuple[Media, ...]


class Images:
    """Safe to use from several threads. It blocks, so keep it off an event loop."""

    def __init__(self, config: EngineConfig, folder: Path, tokenizer: Tokenizer | None) -> None:
        self._limit, self._sources = _read_limit(config), Sources(config)
        self._decoders = threading.Semaphore(DECODERS)
        self._cache, self._lock = OrderedDict[Key, Processed](), threading.Lock()
        self._cached_bytes = 0
        self.is_vision_model = family_name(read_model_config(folder, {})) in FAMILIES
        self.refusal: str | None = None
        """Why no image is taken, if none is."""
        try:
            self._processor: Processor = open_processor(config, folder)
            assert tokenizer
            self._tokenizer, token_id = tokenizer, self._processor.token_id
            self._token = tokenizer.spelling(token_id) or ""
            if tokenizer.added_ids.get(self._token) != token_id:
                raise NoImages(f"The tokenizer lacks this model's image token, {token_id}.")
            self._mark = self._processor.family.mark or self._token
        except NoImages as error:
            self.refusal = str(error)
            if self.is_vision_model:
                logger.info("Images will be refused. %s", error)

    def check_count(self, count: int, param: str) -> None:
        if count and self.refusal:
            raise RequestError(f"{param} cannot hold images. {self.refusal}", param, BAD_IMAGE)
        if count > self._limit:
            raise RequestError(
                f"The prompt has {count} images, and limit_mm_per_prompt allows {self._limit}.",
                param,
                BAD_IMAGE,
            )

    def render(
        self, messages: Sequence[Message], images: list[Given], options: Mapping[str, Any]
    ) -> tuple[str, list[Given]]:
        """From messages with stand-ins, a prompt with a mark for each image, and those in order.

        Many templates place images only in a user's turn, and some not at all. Wherever one would
        drop an image, its mark is written into the message's text.
        """
        self.check_count(len(images), "messages")
        written = self._processor.family.frame.format(self._mark)

        def attempt(*roles: str) -> str:
            def shape(role: str, content: str) -> Any:
                if role in roles and STAND_IN.search(content):
                    return as_parts(content)
                return STAND_IN.sub(lambda _: written, content)

            return self._tokenizer.template.render(messages, shape=shape, **options)

        plainest = attempt()  # which also checks the messages
        texts = (m["content"] for m in messages if isinstance(m.get("content"), str))
        ordered = [images[int(number)] for text in texts for number in STAND_IN.findall(text)]
        self._check_marks(plainest.count(self._mark), len(ordered), "messages")
        if self._tokenizer.template.shows_parts(options.get("chat_template")):
            for roles in (("system", "user", "assistant", "tool"), ("user",)):
                try:
                    if (text := attempt(*roles)).count(self._mark) == len(ordered):
                        return text, ordered
                except RequestError:
                    continue
        return plainest, ordered

    def place(
        self,
        prompt: str | list[int],
        images: list[Given],
        encode: Callable[[str], list[int]],
        capacity: Capacity,
        param: str,
    ) -> Placed:
        """`prompt` has a mark for each image. If it is text, `encode` gives its tokens."""
        import numpy as np  # a front end for text has no other use for it

        self.check_count(len(images), param)
        tokenizer, token_id = self._tokenizer, self._processor.token_id
        if isinstance(prompt, str):
            marks = prompt.count(self._mark)
        else:
            marks = prompt.count(mark_id := tokenizer.added_ids.get(self._mark, token_id))
        self._check_marks(marks, len(images), param)
        processed = self._process_all(images, capacity, param)
        layouts = (each.layout.replace(TOKEN, self._token) for each in processed)
        if isinstance(prompt, str):  # as one text, since a layout's edges may merge with it
            first, *rest = prompt.split(self._mark)
            text = first + "".join(next(layouts) + piece for piece in rest)
            tokens = encode(text)
        else:
            tokens = []
            for token in prompt:
                tokens += tokenizer.encode(next(layouts), False) if token == mark_id else [token]

        places, counts = np.flatnonzero(np.array(tokens) == token_id), [p.tokens for p in processed]
        if len(places) != sum(counts):
            raise RequestError(f"A prompt with images cannot hold {self._token} itself.", param)
        media, mutual = [], self._processor.family.mutual
        for each, own in zip(processed, np.split(places, np.cumsum(counts)[:-1]), strict=True):
            start, stop = int(own[0]), int(own[-1]) + 1
            inputs = each.inputs | {"places": Array.of(own - start)}
            media.append(Media(each.key, start, stop, inputs, cost=len(own), whole=mutual))
        return Placed(tokens, tuple(media))

    def _check_marks(self, marks: int, images: int, param: str) -> None:
        if marks != images:
            raise RequestError(
                f"The prompt must hold {self._mark} once for each image and nowhere else. "
                f"It has {marks} for {images}.",
                param,
                BAD_IMAGE,
            )

    def _process_all(self, images: list[Given], capacity: Capacity, param: str) -> list[Processed]:
        processed, tokens = [], 0
        for number, given in enumerate(images, 1):
            try:
                processed.append(image := self._process(given))
            except BadImage as error:
                raise RequestError(f"Image {number} {error}.", param, BAD_IMAGE) from None
            if self._processor.family.mutual and image.tokens > capacity.max_num_batched_tokens:
                raise RequestError(
                    f"This model computes an image's {image.tokens} tokens in one step, and "
                    f"max_num_batched_tokens is {capacity.max_num_batched_tokens}.",
                    param,
                )
            # As soon as it is known, so that the context bounds the memory that a prompt takes.
            if (tokens := tokens + image.tokens) >= capacity.max_model_len:
                raise RequestError(
                    f"This model's maximum context length is {capacity.max_model_len} tokens, and "
                    f"the prompt is too long: its images alone take at least {tokens}.",
                    param,
                    "context_length_exceeded",
                )
        return processed

    def _process(self, given: Given) -> Processed:
        from headrace.frontend.media.decoding import decode  # pillow is an extra

        source, key = given.source, None
        if isinstance(source, os.PathLike):
            source = Path(source).absolute().as_uri()
        if isinstance(source, str):
            source = self._sources.read(source)
        if isinstance(source, bytes):
            # A hit shows in the time to the first token, so each tenant has its own.
            key = tenant_name.get(), hashlib.sha256(source).digest(), given.low_detail
            with self._lock:
                if key in self._cache:
                    self._cache.move_to_end(key)
                    return self._cache[key]
        with self._decoders:
            try:
                processed = self._processor(decode(source, given.low_detail))
            except ValueError as error:
                raise BadImage(f"does not suit this model: {str(error).rstrip('.')}") from None
        if key:
            self._remember(key, processed)
        return processed

    def _remember(self, key: Key, processed: Processed) -> None:
        with self._lock:
            if self._cache.setdefault(key, processed) is processed:
                self._cached_bytes += _size(processed)
            while self._cached_bytes > CACHE_BYTES:
                self._cached_bytes -= _size(self._cache.popitem(last=False)[1])


def _size(processed: Processed) -> int:
    return sum(len(array.data) for array in processed.inputs.values())


def _read_limit(config: EngineConfig) -> int:
    for kind, most in config.limit_mm_per_prompt.items():
        whole = type(most) is int and most >= 0
        if not whole or not (kind == "image" or (kind in ("audio", "video") and most == 0)):
            raise StartupError(
                f"limit_mm_per_prompt cannot hold {kind}: {most!r}. "
                'Give a number of images, as in {"image": 4}.'
            )
    return config.limit_mm_per_prompt.get("image", DEFAULT_LIMIT)
