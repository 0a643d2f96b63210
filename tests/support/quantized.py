"""Tiny checkpoints that the quantisation libraries wrote, in `reference/make_quantized.py`."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from support.checkpoints import _tokenizer

VOCABULARY = 96
TOKENS = np.random.RandomState(1).randint(3, VOCABULARY, 300).tolist()
_WRITTEN = Path(__file__).parents[1] / "reference/quantized"
_TYPES = {"F32": "f4", "F16": "f2", "I64": "i8", "I32": "i4", "U32": "u4", "I8": "i1", "U8": "u1"}
_TYPES |= {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
NAMES = sorted(path.name for path in _WRITTEN.glob("*"))


def sketch(matrix):
    """Returns a matrix's root mean square, and four sums of its values with random signs, which any change moves."""
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (4, matrix.size))
    values = matrix.astype(np.float64).ravel()
    return [float(f"{own:.8g}") for own in (np.sqrt(np.mean(values**2)), *signs @ values)]


def write_quantized(name, folder):
    shutil.copytree(_WRITTEN / name, folder, dirs_exist_ok=True)
    tokenizer = _tokenizer()
    vocabulary = dict(list(tokenizer["model"]["vocab"].items())[:VOCABULARY])
    tokenizer["model"] |= {"vocab": vocabulary, "byte_fallback": False}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def expected(name):
    return json.loads((_WRITTEN / name / "expected.json").read_text())


def configure(folder, changes):
    """Changes fields of the quantisation's config, or with None removes all of it."""
    path = next(folder.glob("hf_quant_config.json"), folder / "config.json")
    config = json.loads(path.read_text())
    field = "quantization" if "quantization" in config else "quantization_config"
    path.write_text(json.dumps(config | {field: changes and config[field] | changes}))


def edit_stored(folder, edit):
    """safetensors can write 8-bit floats from NumPy, but cannot read them back."""
    stored = deserialize((path := folder / "model.safetensors").read_bytes())
    edit(tensors := {name: np.frombuffer(t["data"], _TYPES[t["dtype"]]).reshape(t["shape"]) for name, t in stored})
    save_file({name: np.array(tensor, order="C") for name, tensor in tensors.items()}, path)
