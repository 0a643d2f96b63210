"""The sandbox's processes: what crosses their channel, and how their deaths are reported."""

import copy
import os
import time
from contextlib import closing

import pytest

from hotloop.core.errors import InputError
from hotloop.frontend.sandbox import SandboxPool


def test_lone_surrogates_and_huge_integers_survive_both_ways():
    value = {"\ud800": ["a\udfff\n", 10**40, -(2**64)]}
    with closing(SandboxPool("the test", 5)) as pool:
        assert pool.call(copy.copy, value, param="field") == value


def test_a_process_that_hangs_or_dies_is_reported_and_replaced():
    with closing(SandboxPool("the test", 0.2)) as pool:
        with pytest.raises(InputError, match="took longer"):
            pool.call(time.sleep, 30, param="field")
        with pytest.raises(InputError, match="too large or too deep"):
            pool.call(os._exit, 1, param="field")
        assert pool.call(abs, -1, param="field") == 1
