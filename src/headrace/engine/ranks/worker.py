"""A rank's process. Its arguments are descriptors: the last is that of its channel.

It ends as soon as any of them is closed, even in the middle of a collective.
"""

import gc
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from headrace.config.engine import EngineConfig
from headrace.engine.channel import Channel, listen
from headrace.engine.loading import load_runner
from headrace.engine.ranks.messages import (
    AdapterRead,
    Answer,
    Drafts,
    Join,
    Launch,
    Order,
    ReadAdapter,
    Sample,
    Stepped,
)
from headrace.engine.transfer.ranks import Copied, Copier, Copy
from headrace.errors import HeadraceError
from headrace.log import configure_logging
from headrace.models.files import METADATA
from headrace.models.gguf.source import fetch_model
from headrace.platforms.collectives import CollectiveError, join, share_cores
from headrace.platforms.devices import take_device
from headrace.protocol.messages import Failed
from headrace.runner.finisher import PendingStep
from headrace.runner.sampler import Masks

logger = logging.getLogger("headrace.engine")

DEFERENCE_SECONDS = 5  # for which a rank that lost another lets that one's end be reported first


class Rank:
    """A runner, and the orders that drive it."""

    def __init__(self, order: Join, answer: Callable[[Answer], None]) -> None:
        config, seat, folder = order.config, order.seat, Path(order.folder)
        configure_logging(config.log_level, config.log_format)
        if not folder.exists():  # on another machine than the front end's
            folder = _fetch_alike(config, folder)
        share_cores(seat.tenants * (config.data_parallel_size if seat.local else 1))
        meet = partial(join, venue=order.venue, seat=seat)
        self._runner, loaded = load_runner(config, folder, meet)
        self._answer, self._speaks = answer, seat.rank == seat.width * (seat.stages - 1)
        # Where the device runs on its own, waiting for one step must not hold up the next.
        waiter = ThreadPoolExecutor(1, "rank-waiter", partial(take_device, config))
        self._waiter = waiter if loaded.runs_ahead else None
        blocks = self._runner.blocks
        self._copier = Copier(blocks, partial(take_device, config)) if blocks else None
        answer(loaded)

    def launch(self, order: Launch) -> None:
        self._runner.fill_in(order.sampled)
        self._sample = self._runner.launch(order.plan)

    def tell_drafts(self) -> None:
        if self._speaks:
            self._answer(Drafts(self._runner.drafts()))

    def sample(self, order: Sample) -> None:
        masks = None
        if order.masks:
            packed, picks, complete, last = order.masks
            masks = Masks(packed.numpy().copy(), picks.numpy().copy(), complete, last)
        pending = self._sample(masks)
        del self._sample  # and with it the logits
        if self._speaks and self._waiter:
            self._waiter.submit(self._report, pending)
        elif self._speaks:
            self._report(pending)

    def read_adapter(self, order: ReadAdapter) -> None:
        def report(read: Future[Any]) -> None:
            error = read.exception()
            self._answer(AdapterRead(order.load.place, None if error is None else str(error)))

        self._runner.read_adapter(order.load).add_done_callback(report)

    def copy(self, order: Copy) -> None:
        def report(copied: Future[Copied]) -> None:
            with last_words(self._answer):
                self._answer(copied.result())

        assert self._copier
        self._copier.begin(order).add_done_callback(report)

    def _report(self, pending: PendingStep) -> None:
        with last_words(self._answer), torch.inference_mode():
            self._answer(Stepped(pending()))


def _fetch_alike(config: EngineConfig, folder: Path) -> Path:
    """The Hub's cache names a folder by its commit, and all ranks must load the same one."""
    revision = folder.name if folder.parent.name == "snapshots" else config.revision
    return fetch_model(replace(config, revision=revision), METADATA)


@contextmanager
def last_words(answer: Callable[[Answer], None]) -> Iterator[None]:
    """Any fault ends the process, since the other ranks cannot go on without this one's part."""
    try:
        yield
    except Exception as error:
        message = str(error)
        if isinstance(error, CollectiveError):
            time.sleep(DEFERENCE_SECONDS)
        if not isinstance(error, HeadraceError | ConnectionError):
            logger.exception("A rank failed")
            message = f"A rank failed: {type(error).__name__}: {error}"
        with suppress(OSError):
            answer(Failed(message))
        os._exit(1)


@torch.inference_mode()
def serve(inbox: SimpleQueue[Order], answer: Callable[[Answer], None]) -> None:
    while True:
        match order := inbox.get():
            case Join():
                rank = Rank(order, answer)
                gc.freeze()  # or each full collection would walk all of torch
            case Launch():
                rank.launch(order)
            case Drafts():
                rank.tell_drafts()
            case Sample():
                rank.sample(order)
            case ReadAdapter():
                rank.read_adapter(order)
            case Copy():
                rank.copy(order)


def main() -> None:
    inbox, lock = SimpleQueue[Order](), threading.Lock()
    for descriptor in sys.argv[1:]:
        channel = Channel[Order, Answer](socket.socket(fileno=int(descriptor)), Order)
        threading.Thread(target=listen, args=(channel, inbox), daemon=True).start()

    def answer(message: Answer) -> None:
        with lock:
            channel.send(message)

    with last_words(answer):
        serve(inbox, answer)


if __name__ == "__main__":
    main()
