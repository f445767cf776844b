"""`headrace verify`."""

import math
import random
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec
import tyro

from headrace.cli.flags import checked, parse
from headrace.config.engine import EngineConfig
from headrace.engine.child import run_module
from headrace.errors import HeadraceError, StartupError
from headrace.frontend.gate import Prompt
from headrace.frontend.llm import LLM
from headrace.frontend.outputs import Logprobs, RequestOutput
from headrace.frontend.params import SamplingParams
from headrace.models.files import METADATA, fetch
from headrace.models.gguf.source import is_gguf
from headrace.models.pooling.recipe import read_recipe
from headrace.protocol.reference import Question, Reply

TEXTS = (
    "A mill stood where the valley narrowed. Each spring the miller cleared the channel of leaves "
    "and silt, opened the sluice, and listened until the wheel had found its pace. Then he",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n",
    "The three largest planets of the solar system are",
)
TOKEN_PROMPTS = (45, 28, 9)  # lengths, where there is no tokenizer
NEW_TOKENS = 16
STEP_TOKENS = 32  # so few that the prompts are cut into chunks, which share steps with decoding
CANDIDATES = 20
LOGPROB_TOLERANCE = 1e-3
ERROR_RATIO = 1.5


@dataclass(frozen=True, kw_only=True)
class Flags(EngineConfig):
    """Compare a model, as these settings run it on this device, with transformers."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """A model name on the Hugging Face Hub, or a folder."""


def run(arguments: Sequence[str]) -> None:
    config = checked(EngineConfig, parse("verify", Flags, arguments))
    if config.load_format == "dummy":
        raise StartupError("Dummy weights hide mistakes. Leave out --load-format.")
    if is_gguf(config.model):
        raise StartupError("transformers is no reference for GGUF. Verify the original model.")
    folder = fetch(config.model, METADATA, config.revision, config.download_dir)
    if read_recipe(config, folder):
        raise StartupError("verify compares generated text, and this is a pooling model.")
    outputs = _generate(config)
    rows = [row for output in outputs for row in _rows(output)]
    sequences = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    reply = _ask(Question(config, str(folder), sequences, [list(row) for row in rows]))

    matches, finding = judge(outputs, reply)
    if not matches:
        raise HeadraceError(
            f"{config.model} does not match transformers in {reply.dtype}: {finding}."
        )
    print(f"{config.model} matches transformers in {reply.dtype}: {finding}.")


def judge(outputs: list[RequestOutput], reply: Reply) -> tuple[bool, str]:
    ours = [[entry.logprob for entry in row.values()] for out in outputs for row in _rows(out)]
    errors = _errors(ours, reply.exact)
    if reply.rounded is not None:
        error, theirs = _spread(errors), _spread(_errors(reply.rounded, reply.exact))
        finding = f"the logit error against float32 is {error:.3g}, and its own is {theirs:.3g}"
        return error <= ERROR_RATIO * theirs, f"{finding} (limit: {ERROR_RATIO} times that)"

    differing, end = 0, 0
    for output in outputs:
        tokens = output.outputs[0].token_ids
        end += len(_rows(output))
        expected = reply.greedy[end - len(tokens) : end]
        differing += sum(a != b for a, b in zip(tokens, expected, strict=True))
    worst = max(math.inf if math.isnan(error) else abs(error) for row in errors for error in row)
    finding = f"{differing} greedy tokens differ, and logprobs by up to {worst:.2g}"
    return not differing and worst <= LOGPROB_TOLERANCE, f"{finding} (limit: {LOGPROB_TOLERANCE})"


def _generate(config: EngineConfig) -> list[RequestOutput]:
    prompts: Sequence[Prompt] = TEXTS
    if config.skip_tokenizer_init:
        source = random.Random(0)
        prompts = [source.choices(range(10, 200), k=length) for length in TOKEN_PROMPTS]
    config = replace(
        config,
        generation_config="vllm",
        max_logprobs=CANDIDATES,
        max_num_seqs=config.max_num_seqs or len(prompts),
        max_num_batched_tokens=config.max_num_batched_tokens or STEP_TOKENS,
    )
    params = SamplingParams(
        temperature=0,
        max_tokens=NEW_TOKENS,
        ignore_eos=True,
        logprobs=CANDIDATES,
        prompt_logprobs=CANDIDATES,
    )
    with LLM(**vars(config)) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
    if any(output.outputs[0].finish_reason == "error" for output in outputs):
        raise HeadraceError(
            f"{config.model} gave logits that are not numbers. Try another --dtype."
        )
    return outputs


def _ask(question: Question) -> Reply:
    """In a process of its own, since this one does not import torch."""
    with tempfile.TemporaryDirectory() as scratch:
        answer, asked = Path(scratch, "reply"), msgspec.msgpack.encode(question)
        if run_module("headrace.engine.reference", str(answer), stdin=asked):
            raise HeadraceError("transformers could not run the model, so nothing was compared.")
        return msgspec.msgpack.decode(answer.read_bytes(), type=Reply)


def _rows(output: RequestOutput) -> list[Logprobs]:
    rows = [*(output.prompt_logprobs or []), *(output.outputs[0].logprobs or [])]
    return [row for row in rows if row is not None]


def _errors(found: list[list[float]], exact: list[list[float]]) -> list[list[float]]:
    return [
        [0.0 if a == b else a - b for a, b in zip(*pair, strict=True)]  # both may be -inf
        for pair in zip(found, exact, strict=True)
    ]


def _spread(errors: list[list[float]]) -> float:
    """The RMS logit error. Logprobs are logits less a constant a row, which is taken out."""
    means = map(statistics.fmean, errors)
    squares = [
        (error - mean) ** 2 for row, mean in zip(errors, means, strict=True) for error in row
    ]
    return math.sqrt(statistics.fmean(squares))
