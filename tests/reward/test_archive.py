import json
import math
import random
import sqlite3
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from hgemm.gemm import Gemm
from reward.archive import Archive, ArchiveError, Entry
from reward.records import Candidate, Resources, Verdict
from reward.tasks import HgemmTask

TASK, OTHER = HgemmTask(Gemm(64, 64, 64)), HgemmTask(Gemm(128, 64, 64))


def entry(speedup, task=TASK, schedule="direct", **fields):
    verdict = Verdict("ok", "fine", 10 / speedup, 10.0, resources=Resources(32, 0, 1024), **fields)
    return Entry(task, Candidate(f"// {speedup}", schedule), verdict, step=3)


@pytest.fixture
def archive(tmp_path):
    with Archive(tmp_path / "an archive.sqlite") as opened:
        yield opened


def test_verdicts_come_back_whole_after_reopening(archive, tmp_path):
    failure = Entry(TASK, Candidate("'; DROP TABLE verdicts; \0 \ud800"), Verdict("compile_error", "line 1: \ud800"))
    archive.add([entry(0.5), failure])
    with Archive(tmp_path / "an archive.sqlite") as reopened:
        assert len(reopened) == 2
        assert reopened.find(TASK, failure.candidate) == failure.verdict
        assert reopened.best(TASK) == entry(0.5)
        assert reopened.find(OTHER, failure.candidate) is None


def test_only_correct_and_quiet_timings_are_ranked(archive):
    wrong = replace(entry(9), verdict=replace(entry(9).verdict, status="incorrect"))
    archive.add([entry(0.5), entry(1.1), entry(0.1, schedule=None), entry(2, OTHER), entry(5, noisy=True), wrong])
    assert archive.best(TASK) == entry(1.1)
    assert archive.slowest_schedule(TASK) == entry(0.5)
    assert archive.find(TASK, entry(5).candidate) is None
    assert sorted(archive.tasks()) == [TASK, OTHER]


def test_a_failed_write_stores_nothing(archive):
    def entries():
        yield entry(1)
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        archive.add(entries())
    assert (len(archive), archive.tasks()) == (0, [])


def test_exemplars_follow_a_softmax_over_buckets_however_full_they_are(archive):
    archive.add([*(entry(0.55 + i / 1e4) for i in range(40)), entry(1.05), entry(3, OTHER)])
    rng = random.Random(0)
    drawn = Counter(archive.exemplars(TASK, 1, rng, temperature=0.5)[0].candidate.source for _ in range(3000))
    assert drawn["// 1.05"] / 3000 == pytest.approx(1 / (1 + math.exp(-1)), abs=0.03)
    assert len(drawn) == 41
    assert [round(e.verdict.speedup, 1) for e in archive.exemplars(TASK, 5, rng)] in ([1.0, 0.6], [1.1, 0.6])


def test_other_files_are_refused(tmp_path):
    (tmp_path / "text").write_text("not a database, " * 20)
    with pytest.raises(ArchiveError, match="cannot open"):
        Archive(tmp_path / "text")
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(ArchiveError, match="upgrade gemmsmith"):
        Archive(tmp_path / "newer")


def test_look_ups_stay_quick_at_a_million_verdicts(archive, tmp_path):
    """All on one task, which is the worst case. The rows are made in SQL, as `add` would take a minute."""
    with closing(sqlite3.connect(tmp_path / "an archive.sqlite")) as db, db:
        numbers = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 999999)"
        db.execute(f"{numbers} INSERT INTO candidates SELECT printf('%024d', i), i, NULL FROM n")
        db.execute(
            f"{numbers} INSERT INTO verdicts "
            "SELECT NULL, ?, printf('%024d', i), 1, 'ok', 0, i / 1e6, i / 100000, i % 100000, ? FROM n",
            (TASK.key, json.dumps({"status": "ok", "message": ""})),
        )
        db.executemany("INSERT INTO buckets VALUES (?, ?, 100000, ?)", [(TASK.key, b, b * 1e4) for b in range(10)])
    archive.add([entry(1.5)])
    rng = random.Random(0)

    start = time.thread_time()
    for _ in range(200):
        assert len(archive.exemplars(TASK, 2, rng)) == 2
        assert archive.best(TASK) == entry(1.5)
        assert archive.find(TASK, entry(1.5).candidate)
    each_ms = 1e3 * (time.thread_time() - start) / 200
    print(f"{each_ms:.2f} ms for two exemplars, the best kernel and a duplicate, among {len(archive)} verdicts")
    assert each_ms < 10  # One scan of the table takes over 100.
