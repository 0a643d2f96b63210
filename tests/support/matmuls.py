"""Runs the matmul kernel on given weights and activations."""

import numpy as np

from hotloop.core.sizes import round_up
from hotloop.kernels.cpu.matmul import Matmul
from hotloop.kernels.cpu.tiling import choose_tiling, staged_block_bytes
from hotloop.kernels.epilogue import PRODUCT
from hotloop.kernels.formats import Quantized
from hotloop.kernels.rows import FLOAT_ROWS
from hotloop.lang.tracer import CACHE_LINE

from support.harness import encode_rows, run_rows, upload_rows

EPSILON = 2.0**-24


def workspace_bytes(tiling, matrix, matrices, target):
    """Predicts a task's workspace from its tiling alone: the sums, the stage, and AMX's dot products."""
    staged = tiling.staged_blocks * staged_block_bytes(matrix, tiling.tiles[0][1], target)
    dots = 4096 if tiling.amx and isinstance(matrix.format, Quantized) else 0
    return 4 * matrices * tiling.rows * tiling.columns + round_up(staged, CACHE_LINE) + dots


def activations(random, rows, width):
    x = random.normal(size=(rows, width)).astype(np.float32)
    x[rows // 2] = 0
    x[-1, random.integers(width)] = 1e5
    return x


def multiply(device, matrix, weights, x, tiling=None, epilogue=PRODUCT, outputs=(FLOAT_ROWS,), **terms):
    rows, (_, encoded) = len(x), encode_rows(device, x, matrix.format)
    tiling = tiling or choose_tiling(matrix, rows, device.properties)
    kernel = Matmul(matrix, tiling, epilogue, outputs)
    binary = device.kernels.get(kernel, device.properties.target)
    assert binary.workspace_bytes == workspace_bytes(tiling, matrix, len(weights), device.properties.target)
    arguments = {f"weight{n}": weight for n, weight in enumerate(weights)}
    arguments |= {name: upload_rows(device, values) for name, values in terms.items()}
    return run_rows(
        device, kernel, rows, matrix.out_features, tiling.tasks(matrix), tiling.rows, x=encoded, **arguments
    )
