"""Turns a user's GBNF or Lark grammar into a rule in llguidance's dialect of Lark."""

import re

from hotloop.core.errors import InputError
from hotloop.structured_output.gbnf import Expression, is_gbnf, parse
from hotloop.structured_output.lexemes import lexemes_of
from hotloop.structured_output.patterns import NO_CHARACTER, repeat, span


def grammar_rule(text: str, param: str) -> str:
    """Returns the rule for a grammar. `param` is the field that an error names."""
    try:
        if is_gbnf(text):
            text = _as_lark(parse(text))
        elif not re.search(r"(?m)^[ \t]*[?!]?start\b", text):
            raise InputError("it has no first rule; begin with root ::= for GBNF, or start: for Lark")
    except (InputError, RecursionError) as error:
        cause = error if isinstance(error, InputError) else "it is nested too deeply; flatten it"
        raise InputError(f"{param} holds an invalid grammar: {cause}", param) from None
    return f"%lark {{\n{text}\n}}"


def _as_lark(root: Expression) -> str:
    lexemes = lexemes_of(root)
    names: dict[tuple[Expression, bool], str] = {}
    pending: list[tuple[Expression, bool]] = []

    def mention(expression: Expression, in_lexeme: bool) -> str:
        is_lexeme = in_lexeme or expression in lexemes
        if expression.kind != "rule" and is_lexeme == in_lexeme:
            return f"({body(expression, in_lexeme)})"
        if (key := (expression, is_lexeme)) not in names:
            names[key] = f"{'PART' if is_lexeme else 'part'}{len(names)}"
            pending.append(key)
        return names[key]

    def body(expression: Expression, in_lexeme: bool) -> str:
        if expression.kind == "class":
            return f"/{_class(expression)}/"
        if in_lexeme and expression.kind == "sequence" and {part.kind for part in expression.parts} == {"class"}:
            return f"/{''.join(map(_class, expression.parts))}/"
        parts = [mention(part, in_lexeme) for part in expression.parts]
        if expression.kind == "repeat":
            return parts[0] + repeat(expression.least, expression.most) if expression.most else '""'
        return (" | " if expression.kind == "choice" else " ").join(parts) or '""'

    lines = [f"start: {mention(root, False)}"]
    for key in pending:  # which grows
        lines.append(f"{names[key]}: {body(*key)}")
    return "\n".join(lines)


def _class(expression: Expression) -> str:
    members = [span(low, high) for low, high in expression.ranges] or [NO_CHARACTER]
    return members[0] if len(members) == 1 else f"[{''.join(members)}]"
