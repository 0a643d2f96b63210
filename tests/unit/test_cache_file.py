"""A cache file gives back what was written, or nothing."""

import pytest

from hotloop.core.cache_file import CacheFile, label_of
from hotloop.core.files import locked


@pytest.fixture
def written(tmp_path):
    (file := CacheFile(tmp_path / "cache/kind/a.contents", b"key")).write(b"content", "a label")
    return file


def test_it_is_read_back_under_its_key_alone(written):
    assert written.read() == b"content" and CacheFile(written.path, b"another key").read() is None
    with written.path.open("rb") as file:
        assert label_of(file) == "a label"
    assert [path.stat().st_mode & 0o777 for path in written.path.parent.iterdir()] == [0o600]


def test_empty_content_differs_from_none(written):
    written.write(b"", "nothing")
    assert written.read() == b""


def test_damage_to_any_byte_is_noticed(written):
    data = written.path.read_bytes()
    for n in range(len(data)):
        for damaged in data[:n], data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :]:
            written.path.write_bytes(damaged)
            assert written.read() is None


def test_a_file_that_others_can_write_is_not_believed(written):
    written.path.chmod(0o620)
    assert written.read() is None


def test_a_busy_or_unwritable_cache_is_passed_over(written):
    with locked(written.path):
        written.write(b"newer", "a label")
    assert written.read() == b"content"
    (below_a_file := CacheFile(written.path / "kind/b.contents")).write(b"content", "a label")
    assert below_a_file.read() is None
