"""Packed weights are checked before they are used, and what is of no more use is deleted."""

import mmap
import os
import shutil
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest

from hotloop import LLM, HotloopError, SamplingParams
from hotloop.core.files import locked
from hotloop.device.kernel_cache import KernelCache
from hotloop.weights.cache import checksum, packed_file
from hotloop.weights.cache.reclaim import reclaim

from support.checkpoints import TOKENS
from support.commands import KERNEL, TARGET, answer, command
from support.emulator.install import gpu_for_tests
from support.ggufs import write_gguf
from support.suites import quick

PROMPT, GREEDY = {"prompt_token_ids": TOKENS[:40]}, SamplingParams(max_tokens=3, temperature=0, logprobs=0)
DAY = 24 * 3600


@pytest.fixture
def weights(cache_folder, tmp_path, monkeypatch):
    """A folder of packed weights that is the test's own."""
    (tmp_path / "cache/weights").mkdir(parents=True)
    (tmp_path / "cache/kernels").symlink_to(cache_folder / "kernels")
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/weights"


def damage(path, offset, size):
    """Inverts those bytes, and keeps the modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(byte ^ 255 for byte in os.pread(file.fileno(), size, offset)), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def names(folder):
    for thread in threading.enumerate():
        if thread.name == "hotloop-reclaim":
            thread.join()
    return {path.name for path in folder.iterdir()}


def test_damage_while_the_weights_are_in_use_gives_no_answer_and_no_kv(tiny, weights):
    later = {"prompt_token_ids": TOKENS[1:71]}
    with LLM(tiny) as llm:
        (path,) = weights.glob("*.weights")
        age(path, 2)  # which is harmless
        llm.generate(PROMPT, GREEDY)
        damage(path, path.stat().st_size // 2, 64)
        with pytest.raises(HotloopError, match="damaged while in use"):
            llm.generate(later, GREEDY)
    with LLM(tiny) as llm:
        assert [result.num_cached_tokens for result in llm.generate([PROMPT, later], GREEDY)] == [32, 0]


@pytest.mark.parametrize("way", quick(["alone", "draft", "ranks", "cuda"], "alone", "draft"))
def test_damage_is_found_before_any_answer_or_kv_comes_from_it(tiny, weights, tmp_path, caplog, way):
    def ask():
        with LLM(tiny, **options) as llm:
            return llm.generate(PROMPT, GREEDY)[0].outputs

    options = {
        "draft": {"speculative": shutil.copytree(tiny, tmp_path / "draft")},
        "ranks": {"tensor_parallel_size": 2},
        "cuda": {"device": "cuda", "max_num_batched_tokens": 48, "kv_cache_tokens": 512, "kv_swap_gb": 0.01},
    }.get(way, {})
    with gpu_for_tests() if way == "cuda" else nullcontext():
        expected, sound = ask(), {path: path.read_bytes() for path in weights.glob("*.weights")}
        shutil.rmtree(weights.parent / "kv", ignore_errors=True)
        for path in sound:
            damage(path, 40_000, 30_000)
        assert ask() == expected and caplog.text.count("is damaged") == len(sound) == 1 + (way == "draft")
        assert {path: path.read_bytes() for path in sound} == sound
        shutil.rmtree(weights)
        assert ask() == expected  # with the KV that was saved just now


def test_every_part_of_a_packed_file_is_checked(tiny, weights, monkeypatch):
    monkeypatch.setattr(checksum, "PART_BYTES", 30_000)  # more parts than threads
    answer(tiny)
    (path,) = weights.glob("*.weights")
    size = path.stat().st_size

    def passes():
        with path.open("rb") as file:
            return packed_file.take_check(path, file).passes()

    count = (size - 28) // 30_000 + 1
    edges = [28 + (size - 28) * part // count + side for part in range(count) for side in (-1, 0)]
    for offset in 12, *edges, *range(60, size, 997), size - 1:
        damage(path, offset, 1)
        assert not passes(), offset
        damage(path, offset, 1)
    assert passes()


def test_a_check_begins_from_a_name_and_counts_only_while_the_file_is_unchanged(tiny, weights, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    expected = answer(tiny.name)
    (path,) = weights.glob("*.weights")
    monkeypatch.chdir(weights)  # Here the name is no path, as a hub id is none.
    for name, quantization, begins in (str(tiny), "q4", False), (str(tiny), None, True), (tiny.name, "q8", True):
        packed_file._begun.clear()
        packed_file.check_ahead_by_name(name, quantization)
        assert (path in packed_file._begun) == begins
    assert packed_file._begun[path].passes()
    damage(path, 40_000, 30_000)
    assert answer(tiny) == expected


def test_the_command_finds_damage(tiny, weights):
    expected = answer(tiny).text
    damage(*weights.glob("*.weights"), 40_000, 30_000)
    done = subprocess.run(command(tiny), input="", capture_output=True, text=True)
    assert done.stdout == expected + "\n" and done.stderr.count("is damaged") == 1


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_model_that_moves_or_goes_leaves_no_copy(tiny, weights, tmp_path, kind):
    answer(tiny)
    others, folder = names(weights), shutil.copytree(tiny, tmp_path / "0")
    write_gguf(tiny, folder / "m.gguf")
    for name in "123":
        folder = folder.rename(tmp_path / name)
        answer(folder / "m.gguf" if kind == "gguf" else folder)
        suffixes = sorted(name.partition(".")[2] for name in names(weights) - others)
        assert suffixes == ["contents"] * (kind == "gguf") + ["digest", "weights"]
    shutil.rmtree(folder)
    answer(tiny)  # a warm start
    assert names(weights) == others


def test_a_copy_stays_while_it_is_mapped_and_goes_once_its_source_has_changed(tiny, weights, tmp_path):
    with LLM(model := shutil.copytree(tiny, tmp_path / "model")):
        (model / "model.safetensors").write_bytes(b"other weights")
        reclaim(patience=60)
        assert any(weights.glob("*.weights"))
    reclaim(patience=60)
    assert not any(weights.glob("*.weights"))


def test_what_other_versions_and_dead_builders_left(tiny, weights):
    answer(tiny)
    (own,) = weights.glob("*.weights")
    age(own, 400)
    kept, data = names(weights), own.read_bytes()
    other_code = packed_file.PackedHeader.parse(data)._replace(writer=b"other").serialise()
    older, newer = (data[:8] + struct.pack("<I", packed_file.VERSION + step) + data[12:] for step in (-1, 1))
    for number, (suffix, content, days, stays) in enumerate(
        [
            ("weights", older, 0, False),
            ("weights", b"", 0, False),
            ("weights", newer, 29, True),
            ("weights", newer, 31, False),
            ("weights", other_code, 29, True),
            ("weights", other_code, 31, False),
            ("contents", b"damaged", 0, False),
            ("digest", b"damaged", 0, False),
            ("partial", data, 0, False),
            ("lock", b"", 0, False),
            ("notes", b"a user's own", 400, True),
        ]
    ):
        (path := weights / f"{number:016x}-q8.{suffix}").write_bytes(content)
        age(path, days)
        kept |= {path.name} if stays else set()
    with locked(building := weights / f"{'f' * 16}-q8.partial"):
        building.touch()
        reclaim(patience=60)
        assert names(weights) == kept | {building.name, building.with_suffix(".lock").name}


def test_kernels_go_once_they_are_long_unused(tmp_path):
    KernelCache(folder := tmp_path / "kernels").get(KERNEL, TARGET)
    (used,) = folder.iterdir()
    recent, old = (shutil.copy(used, folder / f"{name}-{'0' * 32}.kernel") for name in ("recent", "old"))
    for path, days in (used, 400), (recent, 29), (old, 31):
        age(path, days)
    (folder / f"dead-{'0' * 32}.partial").touch()
    (cache := KernelCache(folder)).get(KERNEL, TARGET)
    reclaim(cache, patience=60)
    assert names(folder) == {used.name, recent.name} and cache.compilations == 0


def test_a_lock_that_deletes_its_file_still_excludes_others(tmp_path):
    def hold(_):
        with locked(tmp_path / "weights/file.weights"):
            inside.append(None)
            time.sleep(1e-4)
            count = len(inside)
            inside.pop()
        return count

    inside = []
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(hold, range(300))) == {1}
    assert not any((tmp_path / "weights").iterdir())


def test_reading_a_header_leaves_the_rest_of_the_file_to_be_cached_in_huge_pages(tmp_path):
    def is_cached(offset):
        with suppress(BlockingIOError):
            return os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT) == 1
        return False

    (path := tmp_path / "cold.weights").write_bytes(bytes(4 << 20))
    with path.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert packed_file.PackedHeader.read(file) is None
        try:
            if is_cached(3 << 20):
                pytest.skip("this file system keeps its files in memory")
        except OSError:
            pytest.skip("this file system cannot tell what is cached")
        assert not is_cached(2 * mmap.PAGESIZE)
