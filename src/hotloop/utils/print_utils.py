"""vLLM's examples import a way to print a vector from a module of this name."""

from collections.abc import Sequence

_SHOWN = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    """Prints a vector's first numbers, and how many it has."""
    numbers = [*map(str, embeds[:_SHOWN]), *["..."] * (len(embeds) > _SHOWN)]
    print(f"{prefix}: [{', '.join(numbers)}] (size={len(embeds)})")
