import json
from pathlib import Path
from zipfile import ZipFile

import pytest

from hotloop import LLM, SamplingParams
from hotloop.cli.app import run_app
from hotloop.device.bundle import export_bundle, import_bundle
from hotloop.device.tuning import Identity, Table, Tuned, Tuning
from hotloop.graph.backends import cpu as lowering
from hotloop.kernels.cpu.matmul import Matmul
from hotloop.kernels.cpu.tiling import matmul_tilings
from hotloop.profiling import autotune

HERE, ENTRIES = Identity("this processor", "avx2", 2), {"an operation": Tuned("a tiling", 0.5)}
RELEASED = Path(__file__).parents[1] / "released"  # files that version 0.1.0 wrote
SMALL = {"max_num_batched_tokens": 4, "kv_swap_gb": 0, "threads": 2}


def answer_and_tilings(model):
    with LLM(model, **SMALL) as llm:
        steps = [step for step in llm._engine.model.program.calls if step.operation]
        answer = llm.generate("abcdefgh", SamplingParams(max_tokens=5, temperature=0, logprobs=2))[0].outputs
        return answer, {step.operation: str(step.kernel.tiling) for step in steps}, steps, llm._engine.model.device


def test_tuning_is_kept_and_used_and_changes_no_bit(tiny, no_saved_kv, monkeypatch, capsys):
    monkeypatch.setattr(lowering, "_matmul_tilings", lambda *arguments: matmul_tilings(*arguments)[:2])
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    expected, by_rule, steps, device = answer_and_tilings(tiny)
    run_app(["tune", str(tiny), "--max-num-batched-tokens=4", "--threads=2"])
    assert "the untuned rule takes" in capsys.readouterr().out
    stored = Table.parse(device.tuning.path.read_bytes()).entries
    assert answer_and_tilings(tiny)[:2] == (expected, {operation: stored[operation].tiling for operation in by_rule})
    assert any("many rows" in operation for operation in stored.keys() - by_rule)

    matmuls = [step for step in steps if isinstance(step.kernel, Matmul)]
    others = {s.operation: str(matmul_tilings(s.kernel.matrix, s.min_rows, device.properties)[1]) for s in matmuls}
    unknown = dict.fromkeys(by_rule.keys() - others, "from some other release")
    device.tuning.add({operation: Tuned(name, 1.0) for operation, name in (others | unknown).items()})
    assert answer_and_tilings(tiny)[:2] == (expected, by_rule | others) and by_rule | others != by_rule


def changed(**fields):
    return json.dumps(json.loads(Table(HERE, ENTRIES).serialise()) | fields).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (changed()[:-9], "not JSON"),
        (b"\xff\0" * 9, "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "not a tuning table"),
        (changed(version=2), "format version 2"),
        (changed(device=["another processor", "avx2", 2]), "measured on another processor"),
        (changed(entries={"a": [["a list"], 0.5]}), "not a tiling and a time"),
        (changed(entries={"a": ["b", float("nan")]}), "not a tiling and a time"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_foreign_table_is_refused_until_it_is_replaced(tmp_path, caplog, data, cause):
    tuning = Tuning(tmp_path, HERE)
    tuning.path.write_bytes(data)
    assert tuning.tilings == {} and cause in caplog.text
    tuning.add(ENTRIES)
    assert tuning.tilings == {"an operation": "a tiling"}


def test_a_bundle_carries_tables_to_the_same_processor_only(tmp_path, caplog):
    source, same, other, bundle = (tmp_path / name for name in ("source", "same", "other", "bundle"))
    Tuning(source / "tuning", HERE).add(ENTRIES)
    Tuning(same / "tuning", HERE).add({"its own": Tuned("kept", 1.0)})
    assert (
        export_bundle(source, bundle) == import_bundle(bundle, same, HERE.processor) == "0 kernels and 1 tuning table"
    )
    assert Tuning(same / "tuning", HERE).tilings == {"an operation": "a tiling", "its own": "kept"}
    assert import_bundle(bundle, other, "another") == "0 kernels" and "refusing" in caplog.text and not other.exists()


def test_a_table_of_the_first_release_is_found_and_read():
    assert Tuning(RELEASED / "tuning", HERE).tilings == {"an operation": "a tiling"}


def test_a_bundle_of_the_first_release_is_imported_and_exported_again(tmp_path):
    bundle, cache = RELEASED / "bundle-0.1.0.zip", tmp_path / "cache"
    assert import_bundle(bundle, cache, HERE.processor) == "1 kernels and 1 tuning table"
    assert Tuning(cache / "tuning", HERE).tilings == {"an operation": "a tiling"}
    export_bundle(cache, tmp_path / "again.zip")
    with ZipFile(bundle) as old, ZipFile(tmp_path / "again.zip") as new:
        assert {name: old.read(name) for name in old.namelist()} == {name: new.read(name) for name in new.namelist()}
