"""Checks a LoRA adapter against the model, before any request is sent with it."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from headrace.config.engine import EngineConfig
from headrace.errors import RequestError, StartupError
from headrace.frontend.gate import Job
from headrace.models.files import fetch
from headrace.models.lora.files import CONFIG, WEIGHTS, AdapterError, read_saved
from headrace.models.lora.fitting import fit
from headrace.protocol.lora import Adaptable, Adapter

REMEMBERED = 4096


@dataclass(frozen=True)
class LoRARequest:
    """The adapter in `lora_path`, a folder or a name on the Hugging Face Hub.

    An adapter is known by its content, so the name and the number are only labels.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class AdapterGate:
    def __init__(self, config: EngineConfig, matrices: Sequence[Adaptable]) -> None:
        self._config, self._matrices = config, matrices
        self._find = lru_cache(REMEMBERED)(self._find_anew)
        self._read = lru_cache(REMEMBERED)(self._read_anew)
        self._lock = threading.Lock()  # so that requests which come together read it once

    def check(self, name: str, source: str, param: str) -> Adapter:
        """This reads the files if they are new or have changed, so keep it off an event loop."""
        if not self._config.enable_lora:
            raise RequestError(f"{param} needs enable_lora to be set.", param)
        try:
            folder = self._folder(source)
            with self._lock:
                return self._read(folder, _stamp(folder / CONFIG), _stamp(folder / WEIGHTS))
        except (AdapterError, StartupError) as error:
            cause = str(error).removesuffix(".")
            raise RequestError(
                f"The LoRA adapter {name!r} cannot be used: {cause}.", param
            ) from None

    def adapter_of(self, request: LoRARequest | None) -> Adapter | None:
        if request is None:
            return None
        path = getattr(request, "lora_path", None)
        if not isinstance(request, LoRARequest) or not isinstance(path, str | os.PathLike):
            raise RequestError("lora_request must be a LoRARequest with a path.", "lora_request")
        return self.check(request.lora_name, os.fspath(path), "lora_request")

    def _folder(self, source: str) -> Path:
        """Only a name on the Hub is remembered: a link may point elsewhere by the next request."""
        path = os.path.expanduser(source)  # noqa: PTH111 (pathlib's calls raise on odd names)
        if not path:
            raise AdapterError("its path is empty")
        if os.path.isfile(path):  # noqa: PTH113
            raise AdapterError(f"{source} is a file. Give the folder that holds {CONFIG}")
        return Path(path).resolve() if os.path.isdir(path) else self._find(source)  # noqa: PTH112

    def _find_anew(self, source: str) -> Path:
        return fetch(source, [CONFIG, WEIGHTS], None, self._config.download_dir).resolve()

    def _read_anew(self, folder: Path, *stamps: object) -> Adapter:
        saved = read_saved(folder)
        fit(saved, self._matrices, self._config.max_lora_rank)
        return Adapter(saved.key, str(folder))


def adapted(job: Job, adapter: Adapter | None) -> Job:
    if adapter is None:
        return job
    return job._replace(requests=[replace(request, adapter=adapter) for request in job.requests])


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None  # reading it will say why
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
