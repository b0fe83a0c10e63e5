import gzip
import json

import pytest

from hgemm.schedules import parse_schedule
from reward.records import Candidate
from reward.replay import SHIPPED, Replay


def test_the_shipped_replay_is_large_enough_and_legal():
    replay = Replay.load()
    assert sum(path.stat().st_size for path in SHIPPED.values()) < 2_000_000
    assert "H100" in replay.card.name
    assert len(replay.tasks) >= 64
    for task in replay.tasks:
        assert len(lines := replay.schedules(task)) >= 150
        assert all(
            str(s := parse_schedule(line)) == line and not s.why_illegal(task.gemm, replay.card) for line in lines
        )


def test_only_what_was_recorded_has_a_time():
    replay = Replay.load()
    task = replay.tasks[0]
    line, device_us = next(iter(replay.timings[task].device_us.items()))
    known, unknown = replay.judge([(task, Candidate("", line)), (task, Candidate("// anything else"))])
    assert (known.status, known.device_us, known.replay) == ("ok", device_us, True)
    assert (unknown.status, unknown.device_us, unknown.replay) == ("refused", None, True)
    assert known.message.startswith("replay")


def test_saving_and_what_cannot_be_read(tmp_path):
    Replay.load().save(path := tmp_path / "replay.json.gz")
    assert Replay.load(path) == Replay.load()
    path.write_bytes(gzip.compress(json.dumps({"version": 2}).encode()))
    with pytest.raises(ValueError, match="version 2"):
        Replay.load(path)
    path.write_text("m,n,k")
    with pytest.raises(ValueError, match="not from `gemmsmith record`"):
        Replay.load(path)
    with pytest.raises(ValueError, match="or one of h100_off_grid, h100_replay"):
        Replay.load("h100")
