"""What the engine's process does once it has loaded: step, report, and take commands."""

import logging
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from headrace.engine.channel import Channel
from headrace.engine.core import Engine
from headrace.errors import EngineError
from headrace.protocol.messages import (
    Abort,
    Command,
    Failed,
    Load,
    Progress,
    Report,
    Submit,
    Vocabulary,
)
from headrace.protocol.request import Update

logger = logging.getLogger("headrace.engine")

BEAT_SECONDS = 1.0  # it reports this often with nothing to say, so that silence means a stall


def run(
    engine: Engine,
    step: Callable[[], list[Update]],
    channel: Channel[Command, Report],
    inbox: SimpleQueue[Command | Failed],
) -> None:
    reported, due, worked = Load(), 0.0, False
    while True:
        updates = step()
        load, now = engine.load, time.monotonic()
        # A front end with no requests may read nothing for hours, while peers keep this one busy.
        if updates or ((load != reported or now >= due) and channel.writable):
            channel.send(Progress(updates, load))
            reported, due = load, now + BEAT_SECONDS
        wait = engine.idle
        while wait or not inbox.empty():
            wait = False
            try:
                command = inbox.get(timeout=BEAT_SECONDS)
            except Empty:
                if worked:
                    engine.rest()
                worked = False
                break
            worked = True  # a peer's work, too, begins with a command that wakes the engine
            if refused := _obey(engine, command):
                channel.send(Progress(refused, reported))


def _obey(engine: Engine, command: Command | Failed) -> list[Update]:
    """Returns the ends of the requests that could not be taken."""
    refused = []
    match command:
        case Vocabulary():
            engine.learn(command)
        case Submit():
            for request in command.unpack():
                try:
                    engine.add(request)
                except Exception as error:
                    logger.exception("The engine could not take a request")
                    engine.abort(request.id)
                    why = f"The engine could not take it ({type(error).__name__}). See the log."
                    refused.append(Update(request.id, [], "error", error=why))
        case Abort(ids):
            for request_id in ids:
                engine.abort(request_id)
        case Failed(message):
            raise EngineError(message)
    return refused
