import math
from dataclasses import dataclass

import numpy as np
import pytest

from hotloop.core.errors import CompileError
from hotloop.device.binary import Binary
from hotloop.device.plan import Call
from hotloop.lang import maths, primitives
from hotloop.lang.target import PORTABLE
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import f16, f32, f64, i32, i64, u16

from support.definitions import FUNCTIONS
from support.harness import Guarded, launch, upload

MAPS = {
    **{name: (f32, f32, getattr(maths, name)) for name in ("exp", "exp2", "log", "tanh", "silu", "gelu", "gelu_tanh")},
    "cos": (f64, f64, lambda k, x: maths.cos_sin(k, x)[0]),
    "sin": (f64, f64, lambda k, x: maths.cos_sin(k, x)[1]),
    "from_half": (u16, f32, primitives.from_half),
    "to_half": (f32, u16, primitives.to_half),
    "bare_half": (f16, f32, lambda k, x: x.to(f32)),
}


@dataclass(frozen=True)
class Map:
    name: str

    def trace(self, k):
        source, result, function = MAPS[self.name]
        x, out = k.input("x", source, per_row=16), k.output("out", result, per_row=16)
        with k.range(k.rows) as row:
            (out + row * 16).store(function(k, (x + row * 16).load(16)))


def apply(device, name, values, dtype=np.float32):
    out = Guarded(device, len(values) * np.dtype(dtype).itemsize)
    rows = len(values) // 16
    launch(device, Map(name), rows, block=rows, x=upload(device, values), out=out.buffer)
    return out.read(dtype)


def test_exp_and_log_keep_their_stated_error(device):
    x = np.linspace(-87, 88, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(apply(device, "exp", x), np.exp(x.astype(float)), rtol=3e-7)
    np.testing.assert_allclose(apply(device, "log", np.exp(x)), np.log(np.exp(x).astype(float)), rtol=3e-7, atol=1e-9)
    edges = apply(device, "exp", np.float32([0, -np.inf, -1e30, np.nan] * 4))
    assert list(edges[:3]) == [1, 0, 0] and np.isnan(edges[3])


def test_exp2_keeps_its_stated_error_and_is_exact_at_its_ends(device):
    x = np.linspace(-125, 0, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(apply(device, "exp2", x), np.exp2(x.astype(float)), rtol=3e-7)
    edges = apply(device, "exp2", np.float32([0, -np.inf, -127, np.nan] * 4))
    assert list(edges[:3]) == [1, 0, 0] and np.isnan(edges[3])


@pytest.mark.parametrize("name", ["tanh", "silu", "gelu", "gelu_tanh"])
def test_activations(device, name):
    x = np.float32([*np.linspace(-12, 12, 4090), 0, -0.0, 1e5, -1e5, 1e15, -1e15])
    expected = FUNCTIONS.get(name, np.tanh)(x.astype(float))
    np.testing.assert_allclose(apply(device, name, x), expected, rtol=1e-6, atol=5e-7)


def test_angles_stay_accurate_deep_in_a_context(device):
    x = np.random.default_rng(0).uniform(0, 2**24, 1024)
    np.testing.assert_allclose(apply(device, "cos", x, np.float64), np.cos(x), atol=1e-8)
    np.testing.assert_allclose(apply(device, "sin", x, np.float64), np.sin(x), atol=1e-8)


def test_every_half_converts_exactly(device):
    bits = np.arange(1 << 16, dtype=np.uint16)
    np.testing.assert_array_equal(apply(device, "from_half", bits), bits.view(np.float16).astype(np.float32))


def test_rounding_to_half_ties_to_even_and_saturates(device):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((halves[:-1] + halves[1:]) / 2, np.float32(math.inf))
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.float32(math.inf))])
    expected = np.clip(x, -65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(apply(device, "to_half", x, np.uint16), expected.view(np.uint16))


def test_mistakes_are_errors_while_tracing():
    k = Tracer("mistakes", PORTABLE)
    with pytest.raises(TypeError, match="no truth"):
        bool(k.program_id > 0)
    with pytest.raises(TypeError, match="expected"):
        k.constant(f32, 1) + k.program_id
    with pytest.raises(TypeError, match="expected"):
        k.constant(f32[4], 1) + k.constant(f32[8], 1)
    with pytest.raises(TypeError, match="is no i64"):
        k.program_id * 0.5
    with pytest.raises(TypeError, match="cannot store"):
        k.output("out", i32).store(k.constant(f32[4], 0))


@dataclass(frozen=True)
class Loops:
    def trace(self, k):
        total, stop = k.variable(i64, 0), k.scalar("stop")
        with k.range(3, stop, 2) as outer:
            for factor in (1, 10):
                with k.range(outer) as inner, k.when(inner % 2 == 1):
                    total.set(total + inner * factor)
        k.output("out", i64, 1)[0] = total


@pytest.mark.parametrize("stop", [-5, 3, 4, 12])
def test_control_flow_means_what_it_does_in_python(cpu, stop):
    out = Guarded(cpu, 8)
    launch(cpu, Loops(), stop=stop, out=out.buffer)
    assert out.read(np.int64)[0] == sum(11 * inner for outer in range(3, stop, 2) for inner in range(1, outer, 2))


@pytest.mark.skipif(PORTABLE.f16, reason="every processor of this kind converts halves")
def test_an_object_that_needs_a_helper_is_refused(cpu):
    with pytest.raises(CompileError, match="undefined symbol"):
        cpu._load(Binary.build(Map("bare_half"), PORTABLE))
    buffer = cpu.allocate(64)
    cpu.launch(Call(Map("exp"), {"x": buffer, "out": buffer}))
