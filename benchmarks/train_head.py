"""Briefly trains draft heads for SmolLM2-135M-Instruct, and measures them through the engine.

    python benchmarks/train_head.py FOLDER            # about 30 minutes on one core
    python benchmarks/train_head.py FOLDER --methods dflash

The target answers the training prompts, each head learns from those answers and is saved in its
authors' layout, and the engine drafts with it on held-out prompts. What FOLDER already holds is not
made again. These heads show that drafting works; they have seen far too little to be of use.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from head_training.answers import Answers, answer
from head_training.prompts import HELD_OUT, everyday_prompts, training_prompts
from head_training.students import DFlash, Eagle3
from head_training.training import SPARE, Round, new_student, rank_tokens, train
from safetensors.torch import load_file, save_file

from headrace.config.engine import EngineConfig
from headrace.engine.core import Engine
from headrace.models.files import METADATA, fetch
from headrace.protocol.request import Request

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 10, 22, 29  # the heads read what enters these
LENGTH, AT_ONCE = 160, 256  # of a training prompt with its answer; and how many share a pass
TOPICAL, EVERYDAY = 1024, 384  # prompts of each kind
# Rounds after the first add the everyday prompts, as half of what is seen.
STUDENTS = {
    "eagle3": (Eagle3, [Round(350, 2e-3, 3)]),
    "dflash": (DFlash, [Round(400, 2e-3, 3), Round(170, 1e-3, 3), Round(50, 4e-4, 4)]),
}
DRAFTS, MEASURED_TOKENS = 4, 128


def chats(tokenizer: Any, prompts: list[str]) -> list[list[int]]:
    turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)


def gather_answers(folder: Path, target: Any, tokenizer: Any) -> Answers:
    prompts = chats(tokenizer, training_prompts(TOPICAL) + everyday_prompts(EVERYDAY))
    parts, count = [], len(prompts)
    for part, first in enumerate(range(0, count, AT_ONCE)):
        if not (path := folder / f"answers-{part}.safetensors").exists():
            print(f"Answering prompts from {first} of {count}", flush=True)
            some = prompts[first : first + AT_ONCE]
            save_file(vars(answer(target, some, LENGTH, LAYERS, tokenizer.eos_token_id)), path)
        parts.append(load_file(path))
    return Answers(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def make_heads(folder: Path, methods: list[str], tokenizer: Any) -> None:
    target = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    data = gather_answers(folder, target, tokenizer)
    topical = Answers(**{name: rows[:TOPICAL] for name, rows in vars(data).items()})
    first, added = torch.arange(SPARE, TOPICAL), torch.arange(TOPICAL, TOPICAL + EVERYDAY)
    for method in methods:
        print(f"Training {method}", flush=True)
        kind, (opening, *later) = STUDENTS[method]
        student = new_student(kind, target, topical)
        train(student, target, topical, first, opening)
        for seed, plan in enumerate(later, 1):
            torch.manual_seed(seed)
            train(student, target, data, torch.cat([first, added.repeat(3)]), plan)
        config, tensors = student.checkpoint(LAYERS, rank_tokens(topical, target.config.vocab_size))
        (folder / method).mkdir(exist_ok=True)
        save_file(tensors, folder / method / "model.safetensors", {"format": "pt"})
        (folder / method / "config.json").write_text(json.dumps(config, indent=2))


def generate(tokenizer: Any, speculation: dict[str, Any] | None) -> tuple[list[list[int]], Any]:
    """Greedy answers to the held-out prompts, and the engine's counts of its drafts."""
    config = EngineConfig(
        model=TARGET,
        dtype="float32",
        max_model_len=256,
        max_num_seqs=len(HELD_OUT),
        speculative_config=speculation,
        log_level="warning",
    )
    engine, ends = Engine(config, fetch(TARGET, METADATA)), frozenset([tokenizer.eos_token_id])
    answers: list[list[int]] = [[] for _ in HELD_OUT]
    for index, prompt in enumerate(chats(tokenizer, HELD_OUT)):
        engine.scheduler.add(Request(index, prompt, MEASURED_TOKENS, stop_token_ids=ends))
    while not engine.scheduler.idle:
        for update in engine.step():
            answers[update.id] += update.tokens
    return answers, engine.load.acceptance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the answers, 1 GB, and the heads")
    parser.add_argument("--methods", nargs="+", choices=STUDENTS, default=list(STUDENTS))
    options = parser.parse_args()
    folder, tokenizer = options.folder, transformers.AutoTokenizer.from_pretrained(TARGET)
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)  # sharp softmaxes make many, and each is slow
    if missing := [m for m in options.methods if not (folder / m / "config.json").exists()]:
        make_heads(folder, missing, tokenizer)

    plain, _ = generate(tokenizer, None)
    print(f"{len(plain)} held-out prompts, {sum(map(len, plain))} tokens, {DRAFTS} to a draft")
    for method in options.methods:
        fixed = {"num_speculative_tokens": DRAFTS, "self_tuning": False}
        head = {"method": method, "model": str((folder / method).resolve())}
        answers, counts = generate(tokenizer, head | fixed)
        shares = " ".join(f"{each / counts.drafts:.3f}" for each in counts.accepted)
        same = sum(ours == theirs for ours, theirs in zip(answers, plain, strict=True))
        print(
            f"{method}: mean accepted length {1 + sum(counts.accepted) / counts.drafts:.3f} over "
            f"{counts.drafts} drafts; by position {shares}; {same} answers as with no drafts"
        )


if __name__ == "__main__":
    main()
