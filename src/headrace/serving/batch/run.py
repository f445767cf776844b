"""A batch from start to end: check the files, load the model, and answer what has no row yet."""

import asyncio
import logging
import signal
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from tqdm import tqdm

from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig
from headrace.errors import HeadraceError, StartupError
from headrace.frontend.dispatcher import Dispatcher
from headrace.frontend.streams import Streams
from headrace.log import configure_logging
from headrace.serving.app import build_app
from headrace.serving.batch.answering import answer
from headrace.serving.batch.ledger import Ledger
from headrace.serving.batch.lines import read_lines
from headrace.serving.batch.output import Output
from headrace.serving.tenants import Tenants

logger = logging.getLogger(__name__)

# One runs and one waits, so that a slot which comes free is filled at the very next step.
LINES_PER_SLOT = 2
LOGGED_PROGRESS_SECONDS = 10


def run_batch(source: Path, target: Path, engine: EngineConfig, server: ServerConfig) -> None:
    configure_logging(engine.log_level, engine.log_format)
    model = (*server.served_model_name, engine.model)[0]
    with closing(Ledger()) as ledger:
        with _explained(f"read {source}"):
            if target.exists() and target.samefile(source):
                raise StartupError(f"The input and the output are the same file, {target}.")
            with _bar(iterable=read_lines(source), desc="Reading", unit="line", delay=1) as lines:
                ledger.add_lines(lines, model)
        with _explained(f"write {target}"), closing(Output(target, ledger)) as output:
            output.lock()
            output.resume()
            try:
                if ledger.rows < ledger.lines:
                    _load_and_answer(engine, server, ledger, output)
                output.finish()
            finally:
                _report(ledger, target)


def _load_and_answer(
    engine: EngineConfig, server: ServerConfig, ledger: Ledger, output: Output
) -> None:
    with closing(Streams(Dispatcher(engine))) as streams:
        width = LINES_PER_SLOT * streams.dispatcher.capacity.max_num_seqs
        try:
            app = build_app(server, streams, Tenants(server, bounded=False))
            asyncio.run(answer_all(app, ledger, output, width))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


async def answer_all(app: FastAPI, ledger: Ledger, output: Output, width: int) -> None:
    """At most `width` lines are in memory. SIGINT and SIGTERM cancel it, between two rows."""
    whole, lines = asyncio.current_task(), ledger.unanswered()
    assert whole
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, whole.cancel)

    async def work(bar: tqdm) -> None:
        for line in lines:
            output.write(line.number, await answer(app, line))
            bar.set_postfix(errors=ledger.failures, refresh=False)
            bar.update()
            await asyncio.sleep(0)  # a line that is refused has waited for nothing

    with _bar(total=ledger.lines, initial=ledger.rows, unit="row") as bar:
        try:
            async with app.router.lifespan_context(app), asyncio.TaskGroup() as group:
                for _ in range(width):
                    group.create_task(work(bar))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def _bar(**options: Any) -> tqdm:
    return tqdm(mininterval=0.1 if sys.stderr.isatty() else LOGGED_PROGRESS_SECONDS, **options)


def _report(ledger: Ledger, target: Path) -> None:
    summary = f"{target} has {ledger.rows} of {ledger.lines} rows, {ledger.failures} with an error."
    if ledger.rows == ledger.lines:
        logger.log(logging.WARNING if ledger.failures else logging.INFO, "%s", summary)
    elif ledger.rows:
        logger.warning("%s The same command resumes the run.", summary)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadraceError(f"Could not {action}: {error.strerror or error}.") from None
    except sqlite3.Error as error:
        raise HeadraceError(
            f"Could not keep a temporary copy of the input: {error}. TMPDIR says where it goes."
        ) from None
