"""Views and side data change how a stored tensor is read."""

from dataclasses import replace

import numpy as np
import pytest

from hotloop.weights.quant.method import FLOAT_METHODS, FloatMethod
from hotloop.weights.rules import apply_rules, separate, shift, transpose
from hotloop.weights.tensors import StoredTensor
from hotloop.weights.views import DeinterleaveHeads, GroupHeads


@pytest.fixture
def store(tmp_path):
    def write(values, name="w"):
        (path := tmp_path / name).write_bytes(data := np.float32(values).tobytes())
        return StoredTensor(name, path, 0, len(data), FLOAT_METHODS["F32"], np.shape(values))

    return write


def matrix(tensor):
    return tensor.method.dequantize(tensor.row_reader()(0, tensor.shape[0])).tolist()


def test_shifts_that_cancel_round_nothing(store):
    tensor = store([1e-9, 3])
    assert apply_rules({"w": tensor}, [shift("w", -1), shift("w", 1)])["w"] == tensor
    assert apply_rules({"w": tensor}, [shift("w", 1), shift("w", 1)])["w"].vector().tolist() == [2, 5]


def test_views_apply_in_their_order(store):
    tensor = store(range(8)).viewed(DeinterleaveHeads(4))
    assert tensor.vector().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
    assert tensor.viewed(GroupHeads(0, 2, 2, 2)).vector().tolist() == [0, 2, 4, 6, 1, 3, 5, 7]


@pytest.mark.parametrize(("run", "second"), [(1, [[1, 5], [3, 7]]), (None, [[2, 6], [3, 7]])])
def test_a_transposed_matrix_separates_by_its_new_rows(store, run, second):
    tensors = {"w": store(np.arange(8).reshape(2, 4))}
    assert matrix(apply_rules(tensors, [transpose("w"), separate("w", "a", "b", run)])["b"]) == second


class ScaledRows(FloatMethod):
    def assemble(self, parts):
        values, scales = (part.view(np.float32) for part in parts)
        return (values * scales).view(np.uint8)


def test_side_data_follows_its_rows_through_splits_and_views(store):
    scales, plain = store([[1], [10], [100], [1000]], "scales"), store(np.arange(8).reshape(4, 2))
    tensor = replace(plain, method=ScaledRows("scaled", plain.dtype), side_data=scales.extents)
    assert matrix(tensor.split(2)[1]) == [[400, 500], [6000, 7000]]
    assert matrix(apply_rules({"w": tensor}, [separate("w", "a", "b")])["b"]) == [[20, 30], [6000, 7000]]
