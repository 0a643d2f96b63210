"""Defines what a quantisation scheme of safetensors provides, and the checks of its config that several share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TypeAlias

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.kernels.formats import GROUP
from hotloop.weights.quant.encoded import EncodedTensor
from hotloop.weights.tensors import StoredTensor

Tensors: TypeAlias = Mapping[str, StoredTensor]
WHOLE = 1 << 30  # as the size of a group or a block: a whole row or column, however long
INTEGER_BITS = 2, 3, 4, 5, 6, 8


class Scheme(ABC):
    """One library's way to store quantised matrices. Making it checks its config, and reads no tensor."""

    is_mlx = False

    @abstractmethod
    def __init__(self, config: JsonConfig) -> None: ...

    @abstractmethod
    def matrix_name(self, tensor: StoredTensor) -> str | None:
        """Returns the name that the matrix would have as floats, if this tensor holds a matrix's quants."""

    @abstractmethod
    def join(self, name: str, tensors: Tensors) -> EncodedTensor:
        """Finds and checks the pieces of the matrix of that name."""


def read_choice(config: JsonConfig, field: str, default: str | None, supported: Collection[str]) -> str:
    """Returns the one of `supported` that the field names, in either case."""
    stated = config.get_str(field, default)
    if not (found := [name for name in supported if name.lower() == stated.lower()]):
        config.fail(f"{field} {brief(stated)} is not supported; supported: {', '.join(supported)}")
    return found[0]


def read_bits(config: JsonConfig, field: str, supported: Collection[int], default: int | None = None) -> int:
    if (bits := config.get_int(field, default)) not in supported:
        config.fail(f"{field} {bits} is not supported; supported: {', '.join(map(str, supported))}")
    return bits


def read_group(config: JsonConfig, field: str, default: int | None = None) -> int:
    """Returns the size of the groups of an integer scheme, or `WHOLE` if a row is one group."""
    if (group := config.get_int(field, default, minimum=-1)) == -1:
        return WHOLE
    if not group or group % GROUP:
        config.fail(f"{field} {group} is not supported; supported: multiples of {GROUP}, and -1 for a whole row")
    return group


def read_block(config: JsonConfig, field: str) -> tuple[int, int]:
    """Returns the rows and the inputs of a block."""
    sides = config.get_list(field, 2)
    return sides.get_int(f"{field}[0]"), sides.get_int(f"{field}[1]")


def refuse_set(config: JsonConfig, **meanings: str) -> None:
    """Raises if one of those fields is set. Each comes with the words for what it would ask for."""
    for field, meaning in meanings.items():
        if config.values.get(field):
            config.fail(f"{field} is set, but {meaning} are not supported; use a copy that was quantised without them")
