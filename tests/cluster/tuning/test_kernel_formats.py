"""What a release stored must open in every later one. The files in tests/fixtures are never rewritten.

Their times are invented.
"""

import gzip
import json
import random
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from cluster.cli import main
from cluster.tuning.bench_results import Row, read_rows
from hgemm.card import H100
from hgemm.compiler import compile_cubin
from hgemm.gemm import Gemm
from hgemm.plan import device_code, make_plan
from hgemm.schedules import parse_schedule
from hgemm.shapes import read_shapes
from hgemm.table import Entry, Table
from reward.archive import Archive
from reward.operators.catalogue import operator_task
from reward.records import Candidate, Profile, Resources, Verdict
from reward.replay import Recorded, Replay
from reward.tasks import HgemmTask

V1, V2 = (Path(__file__).parents[2] / "fixtures" / name for name in ("v1", "v2"))
HOPPER = "hopper m=128 n=128 k=64 swap=0 split=1 spread=0 cm=1 cn=1 group=0 stages=4"
PORTABLE = "portable m=64 n=64 k=32 warps=4 split=1 group=1 stages=3"
DIRECT = "direct m=16 n=8 k=32 wide=1 deep=1 split=1"
SOURCE = '// launch: gemm grid=cdiv(M * N, 256) block=256\nextern "C" __global__ void gemm() {}  // é\n'
SMALL, MEDIUM, LARGE = Gemm(16, 64, 64), Gemm(256, 256, 256), Gemm(2048, 1024, 1024)


def test_a_table():
    table = Table.load(V1 / "table.json")
    assert table.card == H100
    assert table.entries == {
        LARGE: Entry(parse_schedule(f"{HOPPER} fixed=1"), "search", 8.0, 10.0),
        Gemm(256, 256, 256, "bf16", "nn"): Entry(parse_schedule(PORTABLE), "policy_schedule", 3.25, 3.5),
        SMALL: Entry(parse_schedule(DIRECT), "agent", 1.75, 2.5),
        Gemm(5, 5, 5): Entry(SOURCE, "policy_source", 2.0, 3.0),
        Gemm(7, 7, 7, accumulator="fp16"): Entry(SOURCE, "file", 2.0, 1.5),
        Gemm(9, 9, 9): Entry(SOURCE, "refine", 2.0, 2.0),
    }
    assert all(make_plan(entry.source(gemm), gemm, H100).launches for gemm, entry in table.entries.items())


V2_SCHEDULES = {
    "7x272x520/bf16/tn/fp32/swiglu": (
        "hopper m=128 n=8 k=64 swap=1 split=3 spread=0 cm=1 cn=1 group=0 stages=3 chained=2"
    ),
    "72x136x264/fp16/tn/fp32/residual": (
        "hopper m=192 n=40 k=64 swap=1 split=1 spread=0 cm=1 cn=1 group=0 stages=7 once=1 dual=1 eager=1 staged=1"
    ),
    "200x264x136/bf16/tn/fp32": (
        "hopper m=64 n=64 k=64 swap=0 split=1 spread=0 cm=1 cn=1 group=4 stages=3 pingpong=1 trim=2"
    ),
    "37x75x77/bf16/nn/fp32/bias": f"{PORTABLE} chained=1",
}


def test_a_table_with_epilogues_options_and_the_chain_clock():
    entries = Table.load(V2 / "table.json").entries
    assert {gemm.key: entry for gemm, entry in entries.items() if not isinstance(entry.kernel, str)} == {
        key: Entry(parse_schedule(line), "search", 4.0, 5.0, "chain") for key, line in V2_SCHEDULES.items()
    }
    files = [(entry.found_by, entry.clock) for entry in entries.values() if isinstance(entry.kernel, str)]
    assert sorted(files) == [*[("file", "chain")] * 3, ("policy_source", "device")]
    for gemm, entry in entries.items():
        assert isinstance(entry.kernel, str) or entry.kernel.why_illegal(gemm, H100) is None
        assert make_plan(entry.source(gemm), gemm, H100).launches


def test_stored_cuda_files_compile_with_the_present_headers():
    sources = [path.read_text() for path in (V1 / "run" / "kernels").glob("*.cu")]
    sources += [each.kernel for each in Table.load(V2 / "table.json").entries.values() if isinstance(each.kernel, str)]
    included = {name for source in sources for name in re.findall(r"#include <hgemm/(\w+)", source)}
    assert included >= {"hopper", "portable", "direct", "vectors"}
    assert all(compile_cubin(device_code(source), H100.arch) for source in sources)


def test_a_tables_predictor_says_what_it_said():
    """This fails if its features or the cost model change, which then need a version of their own."""
    predictor, gemm = Table.load(V1 / "table.json").predictor, Gemm(200, 264, 520)
    assert (predictor.layout, predictor.longest_side) == ("tn", 2048)
    times_us = {str(schedule): us for schedule, us in predictor.schedules_us(gemm).items()}
    assert times_us == pytest.approx({DIRECT: 9.375436, PORTABLE: 5.452992, HOPPER: 4.860281})
    assert predictor.baseline_us(gemm) == pytest.approx(3.596117)


def test_a_replay():
    timings = {
        HgemmTask(SMALL): Recorded(2.5, {DIRECT: 1.75, PORTABLE: 3.0}),
        HgemmTask(MEDIUM): Recorded(3.5, {DIRECT: 6.0, PORTABLE: 3.25, HOPPER: 4.0}),
        HgemmTask(LARGE): Recorded(10.0, {PORTABLE: 24.0, HOPPER: 8.0}),
    }
    assert Replay.load(V1 / "replay.json.gz") == Replay(H100, timings)


def test_an_archive(tmp_path):
    task = HgemmTask(LARGE)
    with Archive(shutil.copy(V1 / "archive.sqlite", tmp_path)) as archive:
        assert (len(archive), archive.tasks()) == (5, [task])
        best, slowest = archive.exemplars(task, 5, random.Random(0))
        assert (best, slowest) == (archive.best(task), archive.slowest_schedule(task))
        assert (best.candidate.schedule, best.step) == (HOPPER, 3)
        assert best.candidate.source.startswith(f"// schedule: {HOPPER}\n")
        details = Resources(168, 0, 131328, 0.25), Profile(40, 70, 12, 0, 80), H100.name
        assert best.verdict == Verdict("ok", "fine", 8.0, 10.0, 0.001, 0.5, *details)
        assert (slowest.candidate.schedule, slowest.step) == (PORTABLE, None)
        assert slowest.verdict == Verdict("ok", "fine", 24.0, 10.0, replay=True)
        assert ("// noisy", 4) in archive.correct_sources(task) and not archive.find(task, Candidate("// noisy"))
        assert archive.find(HgemmTask(SMALL), Candidate(SOURCE)) == Verdict("incorrect", "it writes nothing")
        on_operator = archive.find(operator_task("relu/4x4"), Candidate("// relu"))
        assert on_operator == Verdict("ok", "fine", 2.0, 3.0, baseline="eager", compiled_us=2.5)
        archive.add([best])
        assert len(archive) == 6


def test_a_benchmark(tmp_path):
    times_us = {"hgemm": 8.0, "torch": 10.5, "cublas": 10.4, "cublaslt_heuristic": 10.25, "cublaslt_tuned": 10.0}
    rows = [
        Row(LARGE, "device", times_us, False, H100.name),
        Row(Gemm(5, 5, 5, "bf16", "nn"), "offline", {"hgemm": 12.0, "torch": 11.5}, True, H100.name),
    ]
    assert read_rows(V1 / "bench.csv") == rows
    lines = (V1 / "bench.csv").read_text().splitlines()
    (unversioned := tmp_path / "bench.csv").write_text("\n".join(line.rpartition(",")[0] for line in lines))
    assert read_rows(unversioned) == rows


def test_recorded_shapes():
    assert read_shapes([str(V1 / "shapes.csv")]) == [Gemm(1, 128, 64), Gemm(7, 128, 64)]


@pytest.fixture
def newer(tmp_path, monkeypatch):
    """A folder of files from a later release."""
    monkeypatch.chdir(tmp_path)
    table = json.loads((V1 / "table.json").read_bytes())
    Path("table.json").write_text(json.dumps({"version": 9}))
    Path("predictor.json").write_text(json.dumps(table | {"predictor": {"version": 9}}))
    Path("replay.json.gz").write_bytes(gzip.compress(json.dumps({"version": 9}).encode()))
    Path("bench.csv").write_text("other,version\n64,9\n")
    with closing(sqlite3.connect(shutil.copy(V1 / "archive.sqlite", "new.archive.sqlite"))) as db:
        db.execute("PRAGMA user_version = 9")
    monkeypatch.setattr("cluster.tuning.tuner.detect_card", lambda: H100)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "tune --shapes 8x8x8 --out table.json",
        "tune --shapes 8x8x8 --out predictor.json",
        "tune --shapes 8x8x8 --out new.json",
        "export table.json --format table --out .",
        "fit h100_validation --table table.json",
        "record --out replay.json.gz",
        "bench --shapes 8x8x8 --out bench.csv",
    ],
)
def test_a_newer_file_is_refused_and_left_as_it_is(command, newer, capsys):
    before = {path: path.read_bytes() for path in newer.iterdir()}
    assert main(command.split()) == 2
    assert re.search(r"version 9, and this release reads up to \d: upgrade gemmsmith", capsys.readouterr().err)
    assert {path: path.read_bytes() for path in newer.iterdir()} == before
