"""Headrace: a small, fast LLM inference and serving engine.

The names exported here and by `headrace.plugin` are the whole public Python API. These load on
first use, so that the command line and the engine process pay only for what they need.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headrace.errors import EngineError, HeadraceError, RequestError, StartupError

if TYPE_CHECKING:
    from headrace.frontend.async_llm import AsyncLLM
    from headrace.frontend.llm import LLM
    from headrace.frontend.lora import LoRARequest
    from headrace.frontend.outputs import (
        ClassificationOutput,
        CompletionOutput,
        EmbeddingOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
    )
    from headrace.frontend.params import RequestOutputKind, SamplingParams, StructuredOutputsParams
    from headrace.frontend.pooling.params import PoolingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EngineError",
    "HeadraceError",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "StartupError",
    "StructuredOutputsParams",
]

_HOMES = {
    "AsyncLLM": "async_llm",
    "ClassificationOutput": "outputs",
    "CompletionOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "LLM": "llm",
    "LoRARequest": "lora",
    "Logprob": "outputs",
    "PoolingOutput": "outputs",
    "PoolingParams": "pooling.params",
    "PoolingRequestOutput": "outputs",
    "RequestOutput": "outputs",
    "RequestOutputKind": "params",
    "SamplingParams": "params",
    "ScoringOutput": "outputs",
    "StructuredOutputsParams": "params",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(import_module(f"headrace.frontend.{_HOMES[name]}"), name)
