"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from headrace.errors import StartupError

logger = logging.getLogger(__name__)

# The Hub's client reads this as it is imported, here and in the processes that are started later.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

METADATA = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    # How a model pools: sentence-transformers' files, and ColBERT's.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*/config.json",
    "artifact.metadata",
]
TOKENIZER = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]


def fetch(
    source: str,
    names: list[str],
    revision: str | None = None,
    download_dir: str | None = None,
    progress: bool = False,
) -> Path:
    """The folder that holds those of `names` that the source has, downloading them if need be.

    The first name is the one that a cached copy cannot do without.
    """
    folder = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's calls raise on odd names)
    if os.path.isdir(folder):  # noqa: PTH112
        return folder
    if os.path.exists(folder):  # noqa: PTH110
        raise StartupError(
            f"{source} is a file. Give the folder that holds the model's config.json."
        )
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise StartupError(f"The folder {source} does not exist.")

    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
                cache_dir=download_dir,
                allow_patterns=names,
                tqdm_class=None if progress else _NoBar,
            )
        )
    except Exception as error:  # the client raises its own errors, its HTTP library's and the OS's
        # Another tool may have filled the cache with only the files that it needed.
        partial = getattr(error, "snapshot_path", None)
        if partial and Path(partial, names[0]).exists():
            logger.warning("Going on with the files at hand. %s", error)
            return Path(partial)
        raise StartupError(_explain(error, source, revision)) from None


class _NoBar(tqdm):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, disable=True, total=options.get("total"))


def _explain(error: Exception, source: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    # The client wraps the Hub's answer when it falls back on its cache and finds nothing there.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return (
            f"{source} is gated. Accept its terms at https://huggingface.co/{source}, "
            "then set HF_TOKEN or run `hf auth login`."
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{source} has no revision {revision!r}. Give a branch, tag or commit that it has."
    if status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
        name = f"{source} at revision {revision!r}" if revision else source
        return (
            f"{name} is not a folder, and {constants.ENDPOINT} offers no such model. "
            "Check the spelling; if the model is private or gated, set HF_TOKEN."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            f"{source} has not been downloaded, and HF_HUB_OFFLINE is set. "
            "Unset it, or give the model's folder."
        )
    return (
        f"Could not download {source} from {constants.ENDPOINT}: {cause or error}. "
        "Check the connection and the disk, set HF_ENDPOINT to a mirror, or give a folder."
    )


def read_text(path: Path) -> str:
    """A text file in UTF-8 or, as some Windows tools write it, with a byte order mark."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Could not read {path}: {error}.") from None
    return text.replace("\r\n", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one if the file is not there."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(
            f"{path} is not valid JSON ({error}). Mend or download it again."
        ) from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object. Mend or download it again.")
    return content


def read_model_config(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise StartupError(f"{folder} has no config.json. Give a model in Hugging Face format.")
    return read_json(folder / "config.json") | dict(overrides)
