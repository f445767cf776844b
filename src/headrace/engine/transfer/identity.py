"""What two engines must have in common for the blocks and encodings of one to serve the other."""

import hashlib
import json
import os
from pathlib import Path

from headrace import __version__
from headrace.config.engine import EngineConfig
from headrace.engine.transfer.link import Link, LinkError
from headrace.engine.transfer.messages import Hello
from headrace.engine.transfer.site import Site
from headrace.models.checkpoint import find_weights
from headrace.models.files import read_model_config
from headrace.models.gguf.folder import read_manifest

SAMPLES, SAMPLE_BYTES = 2048, 512  # from each file of weights: all of them would take minutes


def identify(config: EngineConfig, folder: Path, site: Site) -> dict[str, str]:
    """By the name under which a difference is reported."""
    blocks, capacity = site.mover.format, site.ready.capacity
    facts = {
        "version": __version__,
        "config.json": read_model_config(folder, config.hf_overrides),
        "weights": [_sample(path) for path in _weight_files(config, folder)],
        "quantization": config.quantization,
        "model_impl": blocks.model_impl,
        "dtype": blocks.dtype,
        "max_model_len": blocks.max_length,  # some rotations depend on it
        "mm_processor_kwargs": config.mm_processor_kwargs,
        "deterministic": config.deterministic,
        "block_size": capacity.page_size,
        "cache layout": (blocks.layout, capacity.groups),
        "tensor_parallel_size": config.tensor_parallel_size,
        "pipeline_parallel_size": config.pipeline_parallel_size,
    }
    spelled = {name: json.dumps(each, sort_keys=True, default=str) for name, each in facts.items()}
    return {name: hashlib.sha256(each.encode()).hexdigest() for name, each in spelled.items()}


def introduce(link: Link, secret: bytes, identity: dict[str, str], calling: bool) -> None:
    """Raises `LinkError` unless the other side holds the same secret and the same model."""
    link.shake_hands(secret, calling)
    link.send(Hello(identity))
    if not isinstance(hello := link.receive(), Hello):
        raise LinkError("it did not say what it serves")
    if others := [name for name, own in identity.items() if hello.identity.get(name) != own]:
        raise LinkError(f"it differs in {', '.join(others)}")


def _weight_files(config: EngineConfig, folder: Path) -> list[Path]:
    if config.load_format == "dummy":
        return []
    if manifest := read_manifest(folder):
        return [Path(path) for path in manifest.paths]
    return find_weights(config, folder, progress=False)


def _sample(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(size.to_bytes(8))
    with path.open("rb") as file:
        for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            digest.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    return digest.hexdigest()
