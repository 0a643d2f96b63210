"""What `embed`, `score` and `classify` give back. Numbers stay packed until they are read, to keep memory small."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class PooledOutput:
    """One row of a call's results."""

    __slots__ = "_index", "_rows"

    def __init__(self, rows: "NDArray[np.float32]", index: int) -> None:
        self._rows, self._index = rows, index

    @property
    def data(self) -> "NDArray[np.float32]":
        """The numbers as a NumPy array, with no copy."""
        row: NDArray[np.float32] = self._rows[self._index]
        return row

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.data.tobytes() == other.data.tobytes()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles only its own row."""
        return type(self), (self.data[None].copy(), 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data.tolist() if len(self.data) <= 8 else f'size={len(self.data)}'})"


class EmbeddingOutput(PooledOutput):
    """A text's vector."""

    __slots__ = ()

    @property
    def embedding(self) -> list[float]:
        return list(self.data.tolist())


class ClassificationOutput(PooledOutput):
    """A text's probability for each of the model's classes."""

    __slots__ = ()

    @property
    def probs(self) -> list[float]:
        return list(self.data.tolist())


class ScoringOutput(PooledOutput):
    """How well a document suits a query."""

    __slots__ = ()

    @property
    def score(self) -> float:
        return float(self.data[0])


_Output = TypeVar("_Output", bound=PooledOutput)


@dataclass(frozen=True, slots=True)
class PoolingRequestOutput(Generic[_Output]):
    """The result of one text, or of one pair."""

    outputs: _Output
    _tokens: bytes = field(repr=False)
    request_id: str = field(compare=False)
    finished: bool = True

    @property
    def prompt_token_ids(self) -> list[int]:
        return array("i", self._tokens).tolist()
