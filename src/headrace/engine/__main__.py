"""The engine process. Its one argument is the descriptor of its end of the channel."""

import gc
import logging
import os
import socket
import sys
import threading
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from headrace.engine.channel import Channel, listen
from headrace.errors import HeadraceError
from headrace.log import configure_logging
from headrace.protocol.messages import Abort, Command, Failed, Ready, Report, Start


def serve(channel: Channel[Command, Report], inbox: SimpleQueue[Command | Failed]) -> None:
    # Imported here, so that torch loads while the listener runs and the front end finds the model.
    from headrace.engine.core import Engine
    from headrace.engine.fleet.placement import settings_of
    from headrace.engine.loop import run
    from headrace.engine.profiling import Profile
    from headrace.platforms import device_name

    start = inbox.get()
    assert isinstance(start, Start)
    configure_logging(start.config.log_level, start.config.log_format)
    profile = Profile(start.config.profiler_config) if start.config.profiler_config else None
    config = settings_of(start.replica, start.config)
    engine = Engine(config, Path(start.folder), inbox.put, partial(inbox.put, Abort([])))
    step = partial(profile.step, engine) if profile else engine.step
    abilities = engine.capacity, engine.vocab_size, engine.takes_images, engine.adaptable
    channel.send(Ready(*abilities, on_cpu=device_name(config) == "cpu"))
    gc.freeze()  # or each full collection would walk all of torch while the device waits
    gc.enable()
    run(engine, step, channel, inbox)


def main() -> None:
    gc.disable()  # start-up makes many objects and next to no garbage
    channel = Channel[Command, Report](socket.socket(fileno=int(sys.argv[1])), Command)
    inbox = SimpleQueue[Command | Failed]()
    threading.Thread(target=listen, args=(channel, inbox), daemon=True).start()
    try:
        serve(channel, inbox)
    except HeadraceError as error:
        channel.send(Failed(str(error)))
    except BrokenPipeError:
        pass
    except Exception as error:
        logging.getLogger("headrace.engine").exception("The engine failed")
        channel.send(Failed(f"The engine failed: {type(error).__name__}: {error}"))
    os._exit(1)


if __name__ == "__main__":
    main()
