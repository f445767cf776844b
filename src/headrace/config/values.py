"""Reads the text of a value, which a flag and a YAML key spell alike."""

import re
from decimal import Decimal

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
# vLLM's letters count in thousands when small, and in 1024s when capital.
UNITS = {
    unit: base**power
    for power, letter in enumerate("KMGT", 1)
    for unit, base in {
        letter.lower(): 1000,
        letter + "B": 1000,
        letter: 1024,
        letter + "iB": 1024,
    }.items()
}


def read_number(text: str) -> Decimal:
    """Raises `ValueError` with what is wrong."""
    if re.fullmatch(r"[-+]?0\d+", text):
        raise ValueError(f"{text} is octal to some programs. Write it with no leading zero")
    if not re.fullmatch(NUMBER, plain := re.sub(r"(?<=\d)_(?=\d)", "", text), re.ASCII):
        raise ValueError(f"expected a number, got {text!r}")
    return Decimal(plain)


def read_integer(text: str) -> int:
    """A whole number, such as 4096, 1e3, 32k or 1.5GiB."""
    digits, unit = text, 1
    if (found := re.fullmatch(r"(.*\d) ?([A-Za-z]+)", text)) and found[2] in UNITS:
        digits, unit = found[1], UNITS[found[2]]
    number = read_number(digits) * unit
    if unit == 1 and number != int(number):
        raise ValueError(f"expected a whole number, got {text}")
    return int(number)
