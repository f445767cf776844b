"""Writes the tables of docs/from-vllm.md from the one that the error messages use."""

import re
from pathlib import Path

from headrace.config.vllm import ANY, DIFFERENCES, ON

PAGE = Path(__file__).parents[2] / "docs/from-vllm.md"
MARK = "<!-- The rest is written by `make docs` from src/headrace/config/vllm.py. -->\n"


def row(difference):
    flags = ", ".join(f"`--{flag}`" for flag in difference.flags.split())
    values = ", ".join(f"`{value}`" for value in difference.harmless)
    taken = "Yes" if difference.harmless is ANY or difference.harmless is ON else values
    advice = re.sub(
        r"--[a-z][\w.-]*\w(?: '.*')?|\b[A-Za-z]+_[\w.]*\w", r"`\g<0>`", difference.advice
    )
    return f"| {flags} | {taken} | {advice} |\n"


def render():
    head = "| vLLM's flags | Taken | In Headrace |\n|---|---|---|\n"
    tables = (
        f"\n### {topic}\n\n{head}{''.join(map(row, rows))}" for topic, rows in DIFFERENCES.items()
    )
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables)
