"""The path of live rewards, on pretend GPUs. The timing is always a stand-in, and other roles are where named."""

import io
import itertools
import json
import os
import sqlite3
import time
from contextlib import closing

import pytest

from actors.classes import ActorClasses
from actors.stand_ins import StandInCompiler, StandInGpuJudge, StandInLearner, StandInRollout, tuned
from cluster.console import Console
from cluster.errors import RunError
from cluster.scaling import PRETEND_GPUS, throughput
from cluster.train.launch import Launch
from cluster.train.preflight import read_config
from learner.samples import StepReport
from tests.cluster.harness import TINY, rows_of, status_of, steps_of

SHAPES = "tasks.shapes=64x64x64,256x128x512,1024x1024x64,512x512x512"
BARE = (SHAPES, "warmup.steps=0", "tasks.held_out=0", "evaluation.every=0", "compile.workers=2")
STAND_INS = {
    "learner": StandInLearner,
    "rollout": StandInRollout,
    "compile": StandInCompiler,
    "gpu_judge": StandInGpuJudge,
}
pytestmark = pytest.mark.usefixtures("one_ray")


def train(directory, *overrides, classes, gpus=1):
    training = Launch(
        read_config("h100", [f"run.dir={directory}", *overrides]), Console(io.StringIO()), classes=classes, gpus=gpus
    )
    training.execute()
    assert training.state == "finished"
    return training.run


def test_schedules_are_compiled_measured_once_and_evaluated(tmp_path):
    sizes = (
        "tasks.held_out=1",
        "train.steps=2",
        "train.groups=2",
        "train.group_size=2",
        "evaluation.search_schedules=3",
    )
    run = train(
        tmp_path / "run", *TINY, SHAPES, *sizes, "cluster.device=cpu", classes=ActorClasses(gpu_judge=StandInGpuJudge)
    )

    assert [(row["outcome/ok"], row["reward_source"]) for row in rows_of(run.path)] == [(1.0, "live")] * 2
    evaluation = json.loads(run.evaluation_file.read_text())
    assert list(evaluation["contenders"]) == ["trained", "warmed_up", "single_schedule", "cublaslt_tuned"]
    assert (evaluation["held_out_shapes"], evaluation["unmeasured_shapes"]) == (1, 0)
    held_out = f"%/{evaluation['shapes'][0]['shape']}/%"
    with closing(sqlite3.connect(run.archive_file)) as db:
        repeats = "SELECT task FROM verdicts WHERE task NOT LIKE ? GROUP BY task, digest HAVING count(*) > 1"
        assert db.execute(repeats, (held_out,)).fetchall() == []
        assert db.execute("SELECT count(step) FROM verdicts WHERE task LIKE ?", (held_out,)).fetchone() == (0,)
    assert len(list(run.path.glob("kernels/*.cu"))) == 4


def test_a_full_disk_leaves_the_last_checkpoint_usable(tmp_path):
    def start_checkpoint(self, directory):
        self.publish(directory)
        if directory.name.endswith("4"):
            raise OSError(28, "No space left on device")

    settings = (*BARE, "train.steps=6", "train.groups=2", "run.checkpoint_every=2", "cluster.retries=0")
    cramped = ActorClasses(**STAND_INS | {"learner": tuned(StandInLearner, start_checkpoint=start_checkpoint)})
    with pytest.raises(RunError, match="No space left"):
        train(tmp_path / "run", *settings, classes=cramped)
    assert (status_of(tmp_path / "run")["state"], steps_of(tmp_path / "run")) == ("failed", [1, 2, 3, 4])

    run = train(tmp_path / "run", *settings, classes=ActorClasses(**STAND_INS))
    assert "Resuming from the checkpoint of step 2." in (run.logs / "driver.log").read_text()
    assert steps_of(run.path) == [1, 2, 3, 4, 5, 6]


def on_the_card(kind, method, log):
    """A stand-in that notes when it used the GPU, and which it was shown."""

    def note(start):
        with log.open("a") as file:
            print(json.dumps([start, time.time(), method, os.environ["CUDA_VISIBLE_DEVICES"]]), file=file)

    def noted(self, *arguments):
        start = time.time()
        result = getattr(kind, method)(self, *arguments)
        note(start)
        return result

    async def noted_stream(self, *arguments):
        start = time.time()
        async for result in getattr(kind, method)(self, *arguments):
            yield result
        note(start)

    return tuned(kind, latency_s=0.01, **{method: noted_stream if method == "take_turn" else noted})


@pytest.mark.parametrize("shared", [True, False])
def test_timing_has_its_card_alone(tmp_path, shared):
    log = tmp_path / "uses"
    classes = ActorClasses(
        learner=on_the_card(StandInLearner, "update", log),
        rollout=on_the_card(StandInRollout, "take_turn", log),
        gpu_judge=on_the_card(StandInGpuJudge, "judge", log),
        compile=StandInCompiler,
    )
    sizes = ("train.steps=8", "train.groups=4", "train.group_size=4", "train.staleness=2", "rollout.turns=2")
    gpus = 1 if shared else PRETEND_GPUS
    run = train(tmp_path / "run", *BARE, *sizes, f"cluster.share_gpu={shared}", classes=classes, gpus=gpus)

    uses = sorted(map(json.loads, log.read_text().splitlines()))
    assert {method for _, _, method, _ in uses} == {"update", "take_turn", "judge"}
    assert len({card for *_, card in uses}) == (1 if shared else 3)
    overlaps = [later for earlier, later in itertools.pairwise(uses) if later[0] < earlier[1]]
    assert bool(overlaps) != shared
    rows = rows_of(run.path)
    assert max(row["staleness/max"] for row in rows) in (1, 2)
    assert sum(row["phase/rollout_s"] for row in rows) > 0.01 * sum(row["batch/answers"] for row in rows) / 2
    assert rows[0]["tokens_per_s/step"] > 0 and 0 < rows[0]["tokens_per_s/rollout"] < 16 / 0.01
    assert all(row["batch/answers"] == 2 * 4 * row["batch/groups"] for row in rows)


def test_on_a_shared_card_the_groups_take_their_second_turns_together(tmp_path):
    log = tmp_path / "uses"
    classes = ActorClasses(
        learner=StandInLearner,
        rollout=on_the_card(StandInRollout, "take_turn", log),
        gpu_judge=on_the_card(StandInGpuJudge, "judge", log),
        compile=StandInCompiler,
    )
    sizes = ("train.steps=1", "train.groups=4", "train.group_size=4", "rollout.turns=2")
    train(tmp_path / "run", *BARE, *sizes, "cluster.share_gpu=true", classes=classes)

    methods = [method for _, _, method, _ in sorted(map(json.loads, log.read_text().splitlines()))]
    assert [method for method, _ in itertools.groupby(methods)] == ["take_turn", "judge"] * 2


def test_on_a_shared_card_a_policy_that_writes_cuda_warms_up_while_the_rollout_starts(tmp_path):
    warmed = tmp_path / "warmed"

    def start_slowly(self, *arguments):
        time.sleep(3)  # A rollout that did not wait for the starters would take the card first.
        StandInLearner.start(self, *arguments)

    def warmup_step(self, *arguments):
        warmed.touch()
        return StepReport({"loss": 1.0})

    def start_after_the_warm_up(self, *arguments):
        while not warmed.exists():
            time.sleep(0.05)
        StandInRollout.start(self)

    learner = tuned(StandInLearner, start=start_slowly, begin_warmup=lambda self, *_: None, warmup_step=warmup_step)
    rollout = tuned(StandInRollout, start=start_after_the_warm_up)
    writer = ("rollout.form=source", "rollout.max_answer_tokens=2048", "policy.context_tokens=8192")
    writer += ("warmup.steps=1", "train.starters=1")
    sharing = ("cluster.share_gpu=true", "cluster.resident=true", "cluster.call_timeout_s=60", "cluster.retries=0")
    classes = ActorClasses(**STAND_INS | {"learner": learner, "rollout": rollout})
    run = train(tmp_path / "run", *BARE, *writer, *sharing, "train.steps=1", "train.groups=1", classes=classes)
    assert steps_of(run.path) == [1]


def test_each_pool_follows_its_own_load(tmp_path):
    limits = ("cluster.reward.max_replicas=2", "cluster.rollout.max_replicas=2", "cluster.autoscale_every_s=2")
    sizes = ("train.steps=8", "train.groups=4", "train.group_size=4", "train.staleness=2", "rollout.replicas=2")
    classes = ActorClasses(**STAND_INS | {"gpu_judge": tuned(StandInGpuJudge, latency_s=0.1)})
    run = train(tmp_path / "run", *BARE, *limits, *sizes, "cluster.share_gpu=false", classes=classes, gpus=PRETEND_GPUS)
    log = (run.logs / "driver.log").read_text()
    assert "The reward pool goes from 1 to 2" in log
    assert "The rollout pool goes from 2 to 1" in log
    assert "to 3 replicas" not in log


def test_four_replicas_judge_more_than_two_could():
    sizes = ("train.groups=8", "train.group_size=2", "train.staleness=1", "train.steps=4", "reward.replicas=4")
    assert 2 / 0.5 < throughput(*sizes, reward_s=0.5).per_second < 6 / 0.5
