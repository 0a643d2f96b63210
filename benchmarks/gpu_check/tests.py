"""The stages that run the GPU's tests."""

import os

import pytest
from gpu_wheels import ROOT

from gpu_check.stage import Record


class _Plugin:
    """Keeps one part of the tests, and records each outcome at once, so that a stage that is cut off loses none."""

    def __init__(self, record: Record, part: int, parts: int) -> None:
        self._record, self._part, self._parts = record, part, parts

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = items[self._part - 1 :: self._parts]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            error = {"error": report.longreprtext[-4000:]} if report.failed else {}
            self._record("test", name=report.nodeid, outcome=report.outcome, seconds=report.duration, **error)


def run_tests(record: Record, file: str, part: str) -> None:
    """`part` is such as `2of3`."""
    os.chdir(ROOT)
    scratch = f"{os.environ['HOTLOOP_CACHE_DIR']}-{file}-{part}"
    arguments = ["-v", "--tb=short", f"--basetemp={scratch}", "-pno:cacheprovider", "-pno:faulthandler"]
    status = pytest.main(
        [*arguments, f"tests/cuda/test_cuda_{file}.py"], [_Plugin(record, *map(int, part.split("of")))]
    )
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        record("skipped", reason="no test was selected")
    elif status:
        raise SystemExit(status)
