"""Warm-ups that teach speed: rejection fine-tuning on a run's episodes, and a teacher fitted to a replay."""

import asyncio
import io
import json
from collections import Counter

import pytest

from cluster.console import Console
from cluster.curriculum import read_curriculum
from cluster.errors import UsageError
from cluster.good_episodes import best_episodes, read_good_episodes
from cluster.groups import Group
from cluster.lessons import taught_schedules
from cluster.metrics_log import MetricsLog
from cluster.preflight import read_config
from cluster.training import Training
from configs.reward import ScoreConfig
from hgemm.card import H100
from hgemm.gemm import Gemm
from reward.records import Candidate, Verdict
from reward.replay import Recorded, Replay
from reward.tasks import HgemmTask
from rollout.engine import Completion
from rollout.episodes import Episode, Turn
from tests.cluster.harness import TINY, rows_of

TASK = HgemmTask(Gemm(64, 64, 64))


def episode(*turns):
    """From (token, speedup) pairs, where a speedup of 0 is a wrong kernel."""

    def turn(token, speedup):
        verdict = Verdict("ok", "", 1.0, speedup) if speedup else Verdict("incorrect", "")
        completion = Completion(
            token_ids=(token,), allowed=None, logprobs=(0.0,), policy_version=0, temperature=1.0, cut_off=False
        )
        return Turn(
            prompt_ids=(9, token), completion=completion, answer=str(token), candidate=Candidate(""), verdict=verdict
        )

    return Episode(task=TASK, seed=0, turns=tuple(turn(*pair) for pair in turns))


def test_an_episode_is_kept_up_to_its_best_turn_unless_it_loops_or_fails():
    looping, recovering, slow = (
        episode((1, 0), (1, 0), (2, 3.0)),
        episode((3, 0), (4, 2.0), (5, 1.0)),
        episode((6, 1.5)),
    )
    groups = [Group.of(TASK, each, ScoreConfig()) for each in ([looping, recovering, slow], [episode((7, 0))])]
    (kept,) = best_episodes(groups)
    assert (kept["reward"], kept["turns"]) == (2.0, [((9, 3), (3,)), ((9, 4), (4,))])


def test_only_the_best_few_of_each_task_are_read(tmp_path):
    log = MetricsLog(file := tmp_path / "episodes.jsonl")
    for step, token in enumerate([3, 6, 6, 1, 5, 2, 4], 1):
        log.append(
            {"step": step, "episodes": best_episodes([Group.of(TASK, [episode((token, token))], ScoreConfig())])}
        )
    assert sorted(each.answer for each in read_good_episodes(file)) == list("3456")
    assert read_good_episodes(file, without={TASK.key}) == []


def test_a_run_warms_up_on_another_runs_episodes(tmp_path, replay_file):
    def train(name, *overrides):
        settings = [f"run.dir={tmp_path / name}", *TINY, f"reward.replay_file={replay_file}", "train.steps=2"]
        Training(read_config("quickstart", [*settings, *overrides]), Console(io.StringIO())).execute()

    train("first", "rollout.turns=2")
    rows = [json.loads(line) for line in (tmp_path / "first" / "episodes.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [1, 2] and all(row["episodes"] for row in rows)
    imitating = [f"warmup.episodes={tmp_path / 'first'}", "warmup.steps=12", "warmup.anneal=true"]
    with pytest.raises(UsageError, match="another tokenizer"):
        train("other", *imitating, "policy.merges=50")
    train("second", *imitating)
    losses = [row["loss"] for row in rows_of(tmp_path / "second" / "stages" / "warmup")]
    assert losses[-1] < losses[0]
    assert "good episodes of" in (tmp_path / "second" / "logs" / "driver.log").read_text()


def test_the_teacher_carries_a_rule_to_new_shapes_and_sees_no_held_out_one(tmp_path, monkeypatch):
    """The times are invented: one schedule wins where K is short, and the other where it is long."""
    monkeypatch.setattr("cluster.lessons._TEACHER", {"steps": 400})
    short, long = (f"direct m=16 n=16 k={k} wide=1 deep=1 split=1" for k in (32, 64))
    gemms = [Gemm(m, n, k) for m in (32, 128, 512) for n in (64, 256, 1024) for k in (64, 128, 256, 2048, 4096, 8192)]

    def save(poisoned):
        def times(gemm):
            us = {short: 1 + 2 * (gemm.k > 1000), long: 2.0} if HgemmTask(gemm) not in poisoned else {"bad line": 1.0}
            return Recorded(1.0, {line: value * gemm.k for line, value in us.items()})

        Replay(H100, {HgemmTask(gemm): times(gemm) for gemm in gemms}).save(tmp_path / "replay.gz")

    save(())
    config = read_config("quickstart", [f"reward.replay_file={tmp_path / 'replay.gz'}", "warmup.teacher_shapes=60"])
    save(read_curriculum(config).held_out)
    taught = asyncio.run(taught_schedules(config, read_curriculum(config), lambda *_: None))
    assert len(taught) == 60 and not {task.gemm for task in taught} & set(gemms)
    for wanted, depths in ((short, range(257)), (long, range(2048, 8193))):
        lines = Counter(line for task, each in taught.items() if task.gemm.k in depths for line in each)
        assert lines[wanted] > 0.8 * lines.total() > 0
