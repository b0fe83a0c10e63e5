"""The searches, with the cost model and a bias that it cannot know standing in for a GPU."""

import itertools
from statistics import geometric_mean

import pytest

from configs.rollout import RolloutConfig
from hgemm.card import H100
from hgemm.estimate import estimate_us
from hgemm.gemm import Gemm
from hgemm.schedules import parse_schedule
from hgemm.table import Entry, Table
from reward.records import Candidate, Verdict
from reward.tasks import HgemmTask
from rollout.episodes import Episode
from rollout.sampler import Sampler
from rollout.strategies.bayes import STARTUP_TRIALS, Bayes
from rollout.strategies.nearest import Nearest
from rollout.strategies.policy import Policy
from rollout.strategies.random_search import RandomSearch
from rollout.strategies.reference import ReferenceSearch
from rollout.strategies.search import Search, legal_space, measure
from rollout.vocabulary import speed_word

TASK = HgemmTask(Gemm(520, 1000, 4104))
SPACE = legal_space(H100)
HOPPER = "hopper m=64 n={} k=64 swap=0 split=1 spread=0 cm=1 cn=1 group=0 stages=4"


def stand_in_us(schedule, gemm):
    return estimate_us(schedule, gemm, H100) * (1 + abs(schedule.parameters.get("stages", 9) - 3) / 4)


class StandInJudge:
    card = H100

    def __init__(self):
        self.batches = []

    def judge(self, entries):
        self.batches.append(entries)
        schedules = [(parse_schedule(candidate.schedule), task.gemm) for task, candidate in entries]
        assert not any(schedule.why_illegal(gemm, H100) or schedule.fixed for schedule, gemm in schedules)
        return [Verdict("ok", "stand-in", stand_in_us(*each), 10.0) for each in schedules]


def run(strategy, budget, seeds=(0,)):
    searches, judge = [Search(TASK, budget, seed) for seed in seeds], StandInJudge()
    strategy.run(searches, judge)
    assert sum(map(len, judge.batches)) == sum(len(search.trials) for search in searches), "nothing is measured unpaid"
    return searches


def test_a_repeat_is_free_and_the_budget_is_never_passed():
    search, judge = Search(TASK, 3), StandInJudge()
    lines = [HOPPER.format(n) for n in (64, 64, 32, 64, 128, 96)]
    measure(judge, [(search, Candidate(line, line)) for line in lines[:3]])
    measure(judge, [(search, Candidate(line, line)) for line in lines[3:]])
    assert list(search.trials) == [HOPPER.format(n) for n in (64, 32, 128)]
    assert [len(batch) for batch in judge.batches] == [2, 1]


@pytest.mark.parametrize("strategy", [RandomSearch(SPACE), Bayes(SPACE)])
def test_a_longer_search_begins_as_a_shorter_one_and_seeds_differ(strategy):
    (short,), (longer, other) = run(strategy, 12), run(strategy, 14, seeds=(0, 1))
    assert (len(short.trials), len(longer.trials)) == (12, 14)
    assert list(longer.trials)[:12] == list(short.trials)
    assert not set(longer.trials) & set(other.trials)


@pytest.mark.parametrize("strategy", [RandomSearch, Bayes])
def test_a_search_ends_with_its_space(strategy):
    few = SPACE(TASK.gemm)[::900]
    (search,) = run(strategy(lambda gemm: few), 64)
    assert STARTUP_TRIALS < len(few) < 64
    assert set(search.trials) == set(map(str, few))


def test_bayes_learns_where_the_fast_schedules_are():
    def later_us(strategy):
        trials = [trial for search in run(strategy, 30, range(2)) for trial in list(search.trials.values())[15:]]
        return geometric_mean(trial.verdict.device_us for trial in trials)

    family = legal_space(H100, ["hopper"])  # Among several, it would first spend trials on each of them.
    assert later_us(Bayes(family)) < 0.7 * later_us(RandomSearch(family))


def test_nearest_goes_outward_and_skips_repeats_and_what_cannot_run():
    kernels = {
        Gemm(512, 1024, 4096): HOPPER.format(64) + " fixed=1",
        Gemm(512, 1024, 2048): HOPPER.format(64),
        Gemm(512, 512, 2048): HOPPER.format(32) + " eager=1",
        Gemm(64, 64, 64): HOPPER.format(8),
        Gemm(512, 1024, 8192): "direct m=16 n=32 k=64 wide=2 deep=1 split=1",
    }
    table = Table(H100, {gemm: Entry(parse_schedule(line), "search", 1, 1) for gemm, line in kernels.items()})
    (search,) = run(Nearest(legal_space(H100, ["hopper"]), table), 8)
    assert list(search.trials) == [HOPPER.format(n) for n in (64, 32, 8)]


def test_the_reference_search_spends_its_budget_and_finds_the_best():
    (search,) = run(ReferenceSearch(SPACE, Table(H100), {}), 500)
    assert len(search.trials) == 500
    assert search.ranked()[0].verdict.device_us < 1.02 * min(
        stand_in_us(schedule, TASK.gemm) for schedule in SPACE(TASK.gemm)
    )


def test_a_policy_is_greedy_first_and_hears_its_verdicts(small_base, small_policy):
    lines = tuple(map(str, SPACE(TASK.gemm)[::600]))
    sampler = Sampler.start(small_base, small_policy, RolloutConfig(turns=2), H100, device="cpu")
    greedy = Episode(task=TASK, seed=0, greedy=True, schedules=lines)
    first = sampler.take_turn([greedy])[0].pending
    prompts, generate = [], sampler.engine.generate
    sampler.engine.generate = lambda requests: (prompts.extend(r.prompt_ids for r in requests), generate(requests))[1]
    policy = Policy(sampler, lambda task: greedy)

    searches = run(policy, 6, seeds=(0, 1))
    assert all(next(iter(each.trials)) == first.schedule and len(each.trials) == 6 for each in searches)
    assert list(searches[0].trials) != list(searches[1].trials)
    second_turn = sampler.prompter.tokenizer.decode(prompts[2])
    assert f"tried {first.schedule}{speed_word(searches[0].trials[first.schedule].verdict.speedup)}" in second_turn

    answers = policy.first_answers([TASK], 3)[TASK]
    assert answers[0] == first
    assert not any(a == b for a, b in itertools.combinations(answers, 2)) and len(answers) == 3


def test_a_policy_that_has_said_everything_stops(small_base, small_policy):
    sampler = Sampler.start(small_base, small_policy, RolloutConfig(), H100, device="cpu")
    lines = (HOPPER.format(64), HOPPER.format(32))
    (search,) = run(Policy(sampler, lambda task: Episode(task=task, seed=0, greedy=True, schedules=lines)), 5)
    assert set(search.trials) == set(lines)
    assert "no more" in search.stopped
