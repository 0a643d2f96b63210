"""Rewrites a JSON schema for a grammar."""

from hotloop.core.errors import InputError
from hotloop.structured_output.schema import Schema


def enforceable(schema: Schema, param: str, strict: bool = True) -> Schema:
    """Returns a schema whose grammar allows only values that are valid by this one. An error names the field `param`.

    Unless `strict`, nothing is refused: the result enforces all that it can, and ignores the rest.
    """
    # Most requests have no schema, so these stay out of the start.
    from hotloop.structured_output.lenient import relaxed
    from hotloop.structured_output.narrowing import narrowed

    try:
        return narrowed(schema) if strict else relaxed(schema)
    except InputError as error:
        raise InputError(f"in {param}, {error}", param) from None
