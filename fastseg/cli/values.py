"""The kinds of value that a flag takes. argparse quotes a function's name if it raises ValueError."""

import argparse
import math
import re
from fractions import Fraction

from fastseg.bench import PEERS


def size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 512x1024")
    return int(match[1]), int(match[2])


def tile(text: str) -> tuple[int, int]:
    return (count(text),) * 2 if text.isdecimal() else size(text)


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def number(text: str) -> float:
    try:
        return float(Fraction(text))
    except ArithmeticError as error:
        raise ValueError(text) from error


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return [count(part) for part in names(text)]


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0")
    return float(text)


def rate(text: str) -> float:
    if number(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate above 0")
    return number(text)


def probability(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1")
    return float(text)


def path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the name is empty")
    return text


def peers(text: str) -> list[str]:
    chosen = [] if text == "none" else list(dict.fromkeys(names(text)))
    if unknown := [name for name in chosen if name not in PEERS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(PEERS)}")
    return chosen
