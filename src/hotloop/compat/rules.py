"""Defines the rows of the tools' tables, and applies them to the flags that a user gave.

A row lists its flags in a short notation, with a semicolon and a space between two flags:

    --name -n     the spellings, with the main one first
    !-nn          a spelling that turns a switch off; `--no-name` always does
    X  [X]  X...  it takes one value, an optional one, or several; a flag with none of these is a switch
    =a|b          values that ask for nothing, and so always pass; by default, a refused flag passes if false or empty
    $  $NAME      llama-server also reads it from LLAMA_ARG_ and the flag's name, or from LLAMA_ARG_NAME
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Literal, NamedTuple

from hotloop.compat.values import decoded
from hotloop.core.errors import InputError
from hotloop.core.logging import notice

VARIABLE_PREFIX = "LLAMA_ARG_"
ENVIRONMENT = "environment"  # a setting that holds variables for the Hugging Face client

Settings = dict[str, Any]  # hotloop's options, by name
Given = Mapping[str, Any]  # the value of each flag that was given, by its keyword
# A rule turns a flag's value into settings. It returns None to ignore the flag, and raises `Refusal` to refuse it.
Rule = Callable[[Any, Given], Settings | None]


class Refusal(Exception):
    """A flag's value cannot be honoured. The message says what to use."""


class Row(NamedTuple):
    """Flags that share a verdict. `text` explains it in the docs, and is also the remedy in a refusal's message."""

    verdict: Literal["works", "ignored", "refused"]
    usage: str
    text: str
    rule: Rule | None = None  # If a flag works and has no rule, hotloop has an option of the same name.


class Flag(NamedTuple):
    """One flag of a row, or one of hotloop's own."""

    names: tuple[str, ...]
    row: Row
    arity: str = ""  # "", "X", "X X", "[X]" or "X..."
    negations: tuple[str, ...] = ()
    neutral: tuple[str, ...] = ()
    variable: str = ""

    @property
    def keyword(self) -> str:
        return self.names[0][2:].replace("-", "_")

    def spellings(self) -> dict[str, bool]:
        """Returns each spelling, with False for one that turns a switch off."""
        negations = list(self.negations)
        for name in self.names if not self.arity else ():
            if name.startswith("--"):
                prefix, _, rest = name[2:].partition("-")
                opposite = {"enable": "disable", "disable": "enable"}.get(prefix)
                negations += [f"--no-{name[2:]}", *([f"--{opposite}-{rest}"] if opposite else [])]
        return dict.fromkeys(self.names, True) | dict.fromkeys(negations, False)

    def is_neutral(self, value: Any) -> bool:
        value = decoded(value)
        if self.neutral:
            return any(value == decoded(word) for word in self.neutral)
        return self.row.verdict == "refused" and (value is False or (isinstance(value, Sized) and not len(value)))


class Argument(NamedTuple):
    """A flag that was given. `label` is how the user wrote it, without its value."""

    label: str
    flag: Flag
    value: Any


def works(usage: str, text: str, rule: Rule | None = None) -> Row:
    return Row("works", usage, text, rule)


def ignored(text: str, usage: str) -> Row:
    return Row("ignored", usage, text)


def refused(remedy: str, usage: str) -> Row:
    return Row("refused", usage, remedy)


def sets(option: str, read: Callable[[Any], Any] = str) -> Rule:
    """Returns the rule of a flag that is another name for an option."""
    return lambda value, given: {option: read(value)}


def always_on(value: Any, given: Given) -> Settings | None:
    return {} if value else None


def flags_of(*rows: Row) -> Iterator[Flag]:
    for row in rows:
        for usage in re.split(r";\s", row.usage):
            parts: dict[str, list[str]] = {mark: [] for mark in "-!=$X"}
            for word in usage.split():
                parts[word[0] if word[0] in parts else "X"].append(word)
            name = parts["-"][0][2:].replace("-", "_").upper()
            yield Flag(
                tuple(parts["-"]),
                row,
                " ".join(parts["X"]),
                tuple(word[1:] for word in parts["!"]),
                tuple(value for word in parts["="] for value in word[1:].split("|")),
                "".join(VARIABLE_PREFIX + (word[1:] or name) for word in parts["$"]),
            )


def translate(arguments: Iterable[Argument]) -> list[tuple[str, Settings | None]]:
    """Returns each argument's label and settings, or None if it is ignored. Of two uses of a flag, the last counts."""
    latest: dict[str, Argument] = {}
    for argument in arguments:
        latest.pop(argument.flag.keyword, None)
        latest[argument.flag.keyword] = argument
    given = {keyword: argument.value for keyword, argument in latest.items() if argument.value is not None}
    return [(latest[keyword].label, _apply(latest[keyword], given)) for keyword in given]


def _apply(argument: Argument, given: Given) -> Settings | None:
    label, flag, value = argument
    try:
        if flag.is_neutral(value):
            return {}
        if flag.row.verdict == "refused":
            raise Refusal(flag.row.text)
        return flag.row.rule(value, given) if flag.row.rule else None
    except Refusal as refusal:
        is_conditional = flag.arity and (any(flag.neutral) or flag.row.verdict == "works")
        problem = "is not supported with this value" if is_conditional else "is not supported"
        raise InputError(f"{label} {problem}: {refusal}", flag.keyword) from None
    except ValueError as error:
        raise InputError(f"{label} {error}", flag.keyword) from None


def merge(outcomes: Iterable[tuple[str, Settings | None]]) -> tuple[Settings, list[str]]:
    """Returns all the settings, and the labels of the ignored flags. Several flags may add to one JSON object."""
    settings: Settings = {}
    labels = []
    for label, outcome in outcomes:
        if outcome is None:
            labels.append(label)
        for name, value in (outcome or {}).items():
            if isinstance(value, dict) and isinstance(settings.get(name), dict):
                settings[name] = settings[name] | value
            elif value is not None:
                settings[name] = value
    return settings, labels


def report_ignored(labels: list[str]) -> None:
    """Gives the one notice. It has no values, since they may be secret."""
    if labels:
        notice(f"ignoring {', '.join(labels)}, which {'has' if len(labels) == 1 else 'have'} no effect here")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns the end of the message for an unknown name: the known one that it abbreviates or is most like."""
    from difflib import get_close_matches

    names = list(known)
    longer = [each for each in names if each.startswith(name) and len(name) > 4]
    nearest = get_close_matches(name[:200], longer, 1, 0.7) or get_close_matches(name[:200], names)
    nearest.sort(key=lambda each: sorted(each) != sorted(name))  # Swapped letters are the likeliest slip.
    return f"; the nearest is {nearest[0]}" if nearest else ""
