import json
import os
import resource
import stat
import subprocess
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotloop import LLM, InputError, SamplingParams
from hotloop.core.digest import imported_by, source_digest
from hotloop.core.errors import CompileError
from hotloop.core.files import locked
from hotloop.device import kernel_cache
from hotloop.device.binary import Binary
from hotloop.device.bundle import import_bundle
from hotloop.device.kernel_cache import KernelCache, kernel_key
from hotloop.kernels.rope import Rotation
from hotloop.lang.target import AVX2, AVX512_VNNI
from hotloop.weights.cache import packed

from support.checkpoints import MXFP4, write_checkpoint, write_family
from support.commands import KERNEL, PARAMS, TARGET, answer, cache, command


def test_a_binary_is_built_without_a_device_and_refuses_damage():
    binary = Binary.build(KERNEL, AVX512_VNNI)
    data = binary.serialise()
    assert Binary.parse(data) == binary
    assert (binary.entry, binary.kind, binary.signature[0].name) == ("rotation", "avx512-vnni", "slot_mapping")
    for damaged in (b"", data[:20], data[:-1], data[:8] + b"\x02" + data[9:], data[:-9] + b"?" + data[-8:]):
        with pytest.raises(CompileError):
            Binary.parse(damaged)


def test_the_key_covers_parameters_target_source_and_compiler(monkeypatch):
    keys = {kernel_key(KERNEL, AVX2), kernel_key(Rotation(4, 2.0), AVX2), kernel_key(KERNEL, AVX512_VNNI)}
    for name, changed in ("COMPILER_VERSION", "other"), ("source_digest", lambda *_: b""):
        monkeypatch.setattr(kernel_cache, name, changed)
        keys.add(kernel_key(KERNEL, AVX2))
    assert len(keys) == 5


def test_one_compilation_serves_every_thread_and_cache(tmp_path):
    caches = [KernelCache(tmp_path / "kernels") for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda cache: cache.get(KERNEL, TARGET), caches * 2))) == 1
    assert sum(cache.compilations for cache in caches) == 1
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 100), lambda path: path.chmod(0o666)])
def test_a_damaged_or_exposed_kernel_is_rebuilt(tmp_path, harm):
    binary = KernelCache(tmp_path / "kernels").get(KERNEL, TARGET)
    harm(*tmp_path.rglob("*.kernel"))
    for compilations in (1, 0):
        cache = KernelCache(tmp_path / "kernels")
        assert cache.get(KERNEL, TARGET) == binary and cache.compilations == compilations


def test_weights_are_packed_once_and_again_when_stale(tmp_path, cache_folder, caplog):
    def packs():
        caplog.clear()
        with caplog.at_level("INFO"):
            return answer(folder), "packing" in caplog.text

    folder, known = write_checkpoint(tmp_path), set(cache_folder.rglob("*.weights"))
    expected, packed = packs()
    assert packed and packs() == (expected, False)

    (path,) = set(cache_folder.rglob("*.weights")) - known
    with path.open("r+b") as file:
        file.seek(9000)
        file.write(b"damage")
    assert packs() == (expected, True)
    os.truncate(path, 5000)
    assert packs() == (expected, True)

    before = (folder / "model.safetensors").stat()
    write_checkpoint(folder, edit=lambda tensors: tensors["model.norm.weight"].fill(2))
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    changed, packed = packs()
    assert packed and changed != expected
    assert set(cache_folder.rglob("*.weights")) - known == {path}


def test_packed_weights_follow_the_code_of_their_own_quant_methods(tiny, tmp_path, monkeypatch):
    def covered(model):
        modules.clear()
        answer(model)
        return set(imported_by(modules))

    modules = []
    monkeypatch.setattr(packed, "source_digest", lambda *names: modules.extend(names) or source_digest(*names))
    blocks = {"hotloop.weights.quant.ggml", "hotloop.weights.quant.mxfp4"}
    assert blocks <= covered(write_family(MXFP4, tmp_path)) and not blocks & covered(tiny)


def test_an_unusable_cache_costs_three_warnings(tiny, tmp_path, monkeypatch, caplog):
    expected = answer(tiny)
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path / "file/cache"))
    assert answer(tiny) == expected
    assert [record.message.split(" in ")[0] for record in caplog.records if record.levelname == "WARNING"] == [
        "cannot store kernels",
        "cannot store packed weights",
        "cannot store KV",
    ]


def test_a_cache_that_cannot_be_private_is_not_used(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("hotloop.core.files.is_private", lambda status: False)
    KernelCache(tmp_path / "kernels").get(KERNEL, TARGET)
    assert "cannot keep a file private" in caplog.text and not any(tmp_path.rglob("*.kernel"))


def test_a_full_disk_costs_warnings_and_leaves_no_litter(tiny, tmp_path):
    done = subprocess.run(
        command(tiny),
        env=os.environ | {"HOTLOOP_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        input="",
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, answer(tiny).text + "\n")
    assert done.stderr.count("warning: cannot store") == 2
    assert not [path for path in tmp_path.rglob("*.*") if path.suffix not in (".digest", ".kv")]


def test_two_starts_at_once_serve_after_a_killed_one(tiny, tmp_path):
    def start():
        env = os.environ | {"HOTLOOP_CACHE_DIR": str(tmp_path)}
        return subprocess.Popen(command(tiny), env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)

    with start() as first:
        while not any(tmp_path.glob("kernels/matmul*.lock")):
            assert first.poll() is None
            time.sleep(0.002)
        first.kill()
    assert [process.communicate()[0] for process in [start(), start()]] == [answer(tiny).text + "\n"] * 2


def test_nothing_compiles_once_the_engine_is_ready(llm):
    before = llm._engine.model.device.kernels.compilations, len(llm._engine.model.device._addresses)
    llm.generate(["a " * 70, "b"], SamplingParams(max_tokens=3, top_p=0.5, prompt_logprobs=2, n=3))
    assert (llm._engine.model.device.kernels.compilations, len(llm._engine.model.device._addresses)) == before


def test_listing_clearing_and_carrying_the_caches(tiny, tmp_path, monkeypatch):
    folder, bundle = tmp_path / "cache", tmp_path / "kernels.zip"
    assert "0 B" in cache(folder, "list") and "freed 0 B" in cache(folder, "clear") and not folder.exists()
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(folder))
    expected = answer(tiny)
    listing = cache(folder, "list")
    assert f"{tiny}, q8, {'int16' if TARGET.word_dot else 'float16'} KV" in listing
    assert listing.count(f"{tiny}, q8") == 2 and "compiled kernels" in listing

    cache(folder, "export", bundle)
    assert "must be one of" in cache(folder, "clear", "kv", "wieghts", status=1) and any(folder.glob("kv/*"))
    (folder / "weights/mine.weights").touch()
    with locked(next(folder.glob("weights/*q8.weights"))):
        assert "being built" in cache(folder, "clear", "weights")
    cache(folder, "clear")
    assert [path.name for path in folder.glob("*/*")] == ["mine.weights"]

    cache(folder, "import", bundle)
    with LLM(tiny, max_num_batched_tokens=4) as llm:
        assert (
            llm.generate("abc", PARAMS)[0].outputs[0] == expected and llm._engine.model.device.kernels.compilations == 0
        )


def test_a_damaged_or_foreign_bundle_adds_nothing(tmp_path):
    def listing(*members):
        return json.dumps({"version": 1, "kernels": [name.removeprefix("kernels/") for name in members]})

    def bundle(manifest, **members):
        with zipfile.ZipFile(path := tmp_path / "bundle.zip", "w") as archive:
            for name, data in ({"hotloop-bundle.json": manifest} if manifest else {}).items() | members.items():
                archive.writestr(name, data)
        return path

    kernel = Binary.build(KERNEL, TARGET).serialise()
    good, bad = {f"kernels/a-{'0' * 32}.kernel": kernel}, {f"kernels/b-{'0' * 32}.kernel": kernel[:-1]}
    outside = {f"kernels/../a-{'0' * 32}.kernel": kernel}
    for message, manifest, members in [
        ("damaged", listing(*good, *bad), good | bad),
        ("damaged", listing(*good, *bad), good),
        ("no kernel", listing(*outside), outside),
        ("format version 2", '{"version": 2}', good),
        ("damaged", "[", good),
        ("not from", None, good),
        ("not a tuning table", listing(*good)[:-1] + ', "tuning": ["t"]}', good | {"tuning/t": b"[]"}),
    ]:
        with pytest.raises(InputError, match=message):
            import_bundle(bundle(manifest, **members), tmp_path, "")
    os.truncate(bundle(listing(*good), **good), 200)
    with pytest.raises(InputError, match="damaged"):
        import_bundle(tmp_path / "bundle.zip", tmp_path, "")
    assert not list(tmp_path.rglob("*.kernel"))
