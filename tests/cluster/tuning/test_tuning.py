"""What `tune` keeps and when, with the real compiler and stand-ins for the GPU's worker and for memcheck."""

import json
import signal
from dataclasses import replace
from functools import partial

import pytest

from cluster.cli import main
from cluster.runs.run_dir import RunDirectory, write_json
from cluster.train.preflight import read_config
from cluster.tuning.admission import Admission, Finalist
from cluster.tuning.exporting import read_table
from configs.loader import to_yaml
from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.schedules import adapted, parse_schedule
from hgemm.table import Entry, Table, table_for
from reward import archive
from reward.gpu_judge import GpuJudge
from reward.judge import LiveJudge
from reward.nsight import NsightUnavailableError
from reward.quarantine import HaltError
from reward.records import Candidate, JudgeError, Verdict
from reward.tasks import HgemmTask
from rollout.strategies.random_search import RandomSearch
from rollout.strategies.sweep import Sweep

SCHEDULE = parse_schedule("direct m=16 n=8 k=32 wide=1 deep=1 split=1")
GEMMS = [Gemm(m, 64, 64) for m in (8, 16, 24)]


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    """Runs the command, one shape to a batch, and gives its status, its report and the shapes in its table."""
    services = dict.fromkeys(("device", "chain"), "tests.cluster.stand_in_timer:StandInTimer")
    monkeypatch.setattr("reward.judge._SERVICES", services)
    monkeypatch.setattr("reward.gpu_judge.detect_card", lambda _: H100)
    monkeypatch.setattr("cluster.tuning.tuner.detect_card", lambda: H100)
    monkeypatch.setattr("cluster.tuning.tuner.legal_space", lambda *_: lambda _: [SCHEDULE])
    monkeypatch.setattr("cluster.tuning.tuner._SEARCHES_AT_ONCE", 1)
    monkeypatch.setattr("cluster.tuning.admission.sanitize", lambda jobs: [None] * len(jobs))
    out = tmp_path / "my table.json"

    def run(*arguments):
        status = main(["tune", "--shapes", *(gemm.shape for gemm in GEMMS), "--out", str(out), "--json", *arguments])
        return (
            status,
            json.loads(capsys.readouterr().out or "{}"),
            list(Table.load(out).entries) if out.exists() else [],
        )

    return run


def plain_file(blocks, index="i"):
    """The stand-in's time is least for 132 blocks, and grows by 1 us for each doubling away from that."""
    return Candidate(
        f"// launch: gemm grid={blocks} block=32\n"
        'extern "C" __global__ void gemm(const short* a, const short* b, short* c, int m, int n) {\n'
        f"  if (int i = blockIdx.x * 32 + threadIdx.x; i < m * n) c[i] = a[{index}];\n}}"
    )


@pytest.fixture
def run_with(tmp_path, monkeypatch):
    """Makes a run of `smollm_cuda` whose policy wrote these files. The search finds only SCHEDULE."""
    monkeypatch.setattr("reward.judge.LiveJudge.screen", lambda _, batches: [{SCHEDULE: 1.0}] * len(batches))

    def make(files):
        (run := RunDirectory(tmp_path / "run")).path.mkdir()
        run.config_file.write_text(to_yaml(read_config("smollm_cuda", ["pretrain.steps=0"])))
        write_json(run.manifest_file, {"id": "test"})
        with archive.Archive(run.archive_file) as opened:
            opened.add(archive.Entry(HgemmTask(g), file, Verdict("ok", "", us, 9.0), 1) for g, file, us in files)
        return run

    return make


def test_a_file_takes_a_schedules_place_only_by_winning_a_fresh_duel_by_two_percent(tune, run_with, tmp_path):
    # SCHEDULE launches 8, 8 and 16 blocks. On the first shape, the run's own times favoured the wrong file.
    files = [(GEMMS[0], plain_file(4), 1.0), (GEMMS[0], plain_file(10), 2.0), (GEMMS[1], plain_file(9), 1.0)]
    run, out = run_with([*files, (GEMMS[2], plain_file(8), 1.0)]), tmp_path / "my table.json"
    Table(H100, {GEMMS[0]: Entry(SCHEDULE, "search", 1.0, 9.0)}).save(out)
    status, report, _ = tune("--policy", str(run.path))
    duels = [report["duels"][gemm.shape] for gemm in GEMMS]
    assert [(duel["file_us"] < duel["schedule_us"], duel["won"]) for duel in duels] == [(1, 1), (1, 0), (0, 0)]
    entries = [Table.load(out).entries[gemm] for gemm in GEMMS]
    assert (status, [entry.found_by for entry in entries]) == (0, ["policy_source", "search", "search"])
    assert (entries[0].kernel, entries[0].device_us) == (plain_file(10).source, round(duels[0]["file_us"], 3))


def test_a_runs_rules_for_the_card_follow_its_kernels(tune, run_with, tmp_path):
    run = run_with([(GEMMS[0], undecided := plain_file(132, "b[i]"), 1.0)])
    _, report, _ = tune("--policy", str(run.path))
    with archive.Archive(tmp_path / "my table.archive.sqlite") as opened:
        verdict = opened.find(HgemmTask(GEMMS[0]), undecided)
    assert (verdict.status, verdict.dry_run, report["found_by"]) == ("refused", "undecided", {"search": 3})
    (run.path / "faults").mkdir()
    (run.path / "faults" / "0.cu").touch()
    assert tune("--policy", str(run.path))[:2] == (1, {})


def test_they_follow_them_into_an_export_too(tune, run_with):
    run = run_with([(GEMMS[0], plain_file(132, "b[i]"), 1.0), (GEMMS[1], plain_file(132), 1.0)])
    assert list(read_table(str(run.path)).entries) == [GEMMS[1]]
    (run.path / "faults").mkdir()
    (run.path / "faults" / "0.cu").touch()
    with pytest.raises(HaltError, match="faulted or hung"):
        read_table(str(run.path))


def test_each_batch_is_saved_and_a_resume_does_the_rest(tune, tmp_path, monkeypatch):
    search, saved, watched = RandomSearch.run, [], []

    def interrupted(strategy, batch, judge):
        saved.append((tmp_path / "my table.json").exists())
        search(strategy, batch, judge)
        if batch[0].task.gemm == GEMMS[1]:
            raise KeyboardInterrupt

    monkeypatch.setattr(RandomSearch, "run", interrupted)
    monkeypatch.setattr("cluster.tuning.admission.sanitize", lambda jobs: watched.extend(jobs) or [None] * len(jobs))
    assert tune("--strategy", "random") == (130, {}, GEMMS[:2])
    assert saved == [False, True]
    assert [gemm for gemm, _ in watched] == GEMMS[:1], "the two shapes share a cubin"
    status, report, tuned = tune("--strategy", "random", "--resume")
    assert (status, report["tuned"], tuned) == (0, 1, GEMMS)
    assert report["memcheck"] == "1 of 1 distinct kernels passed memcheck."
    status, report, tuned = tune("--resume")
    assert (status, report["tuned"], tuned) == (0, 0, GEMMS)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupted_sweep_keeps_its_leaders(tune, monkeypatch, request, number):
    def screen(judge, batches):
        yield from [{SCHEDULE: 1.0}] * 2
        signal.raise_signal(number)

    # A shell starts background jobs with SIGINT ignored.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = signal.getsignal(number)
    monkeypatch.setattr("reward.judge.LiveJudge.screen", screen)
    assert tune() == (130, {}, GEMMS[:2])
    assert signal.getsignal(number) == before


def favouring_chains(judge, batches):
    """SCHEDULE and its variations alone can run."""
    return [
        {each: 9 - each.chained for each in (SCHEDULE, *tried) if each.listed() == SCHEDULE} for _, tried in batches
    ]


@pytest.mark.slow
def test_a_chain_is_tuned_with_dependent_launches_for_each_epilogue(tune, tmp_path, monkeypatch):
    monkeypatch.setattr("reward.judge.LiveJudge.screen", favouring_chains)
    status, report, tuned = tune("--clock=chain", "--epilogue", "none", "bias", "--rounds=0", "--cautious")
    assert (status, report["clock"], {gemm.epilogue for gemm in tuned}) == (0, "chain", {"none", "bias"})
    entries = Table.load(tmp_path / "my table.json").entries.values()
    assert [(entry.kernel, entry.clock) for entry in entries] == [(replace(SCHEDULE, chained=2), "chain")] * 6


@pytest.mark.slow
def test_a_refinement_that_fails_gives_way_to_what_it_refined(tune, tmp_path, monkeypatch):
    monkeypatch.setattr("reward.judge.LiveJudge.screen", favouring_chains)
    faults = lambda jobs: ["Invalid read" if build.plan.launches[0].dependent else None for _, build in jobs]  # noqa: E731
    monkeypatch.setattr("cluster.tuning.admission.sanitize", faults)
    assert tune("--clock=chain", "--rounds=0")[0] == 0
    assert [entry.kernel for entry in Table.load(tmp_path / "my table.json").entries.values()] == [SCHEDULE] * 3


@pytest.mark.slow
def test_a_cautious_search_dry_runs_all_and_runs_nothing_after_a_fault(tune, monkeypatch):
    screened = []

    def screen(judge, task, builds):
        screened.append([build.dry_run for build in builds])
        if len(screened) == 2:
            raise JudgeError("CUDA_ERROR_ILLEGAL_ADDRESS")
        return [1.0] * len(builds)

    monkeypatch.setattr(GpuJudge, "screen", screen)
    monkeypatch.setattr(Sweep, "start", lambda sweep, gemms, *_: sweep._race({gemm: [SCHEDULE] for gemm in gemms}))
    assert (tune("--cautious"), screened) == ((1, {}, []), [["passed"]] * 2)


@pytest.mark.slow
def test_a_second_card_starts_from_the_firsts_schedules(tune, monkeypatch):
    seeds = {}
    monkeypatch.setattr("cluster.tuning.tuner.detect_card", lambda: replace(H100, name="NVIDIA H200"))
    monkeypatch.setattr(Sweep, "start", lambda _, gemms, known, given: seeds.update(given))
    tune("--shapes=16x28672x4096", "--dtype=bf16", "--epilogue", "none", "swiglu")
    plain, gated = (seeds[Gemm(16, 28672, 4096, "bf16", epilogue=name)] for name in ("none", "swiglu"))
    assert plain[0] == replace(table_for(H100).entries[Gemm(16, 28672, 4096, "bf16")].kernel, fixed=0)
    assert adapted(plain[0], Gemm(16, 28672, 4096, "bf16", epilogue="swiglu"), H100) in gated


def test_what_fails_memcheck_is_never_saved(tune, monkeypatch):
    monkeypatch.setattr("cluster.tuning.admission.sanitize", lambda jobs: ["Invalid read"] * len(jobs))
    status, report, tuned = tune("--strategy", "random")
    assert (status, tuned) == (1, [])
    assert report["failed"] == {gemm.shape: "memcheck: Invalid read" for gemm in GEMMS}


@pytest.mark.parametrize("together", [True, False])
def test_the_runner_up_replaces_what_fails_memcheck(tune, monkeypatch, together):
    finalists = [Finalist(each, "search") for each in (SCHEDULE, replace(SCHEDULE, n=16))]
    reports = iter(["Invalid read", None])
    monkeypatch.setattr("cluster.tuning.admission.sanitize", lambda jobs: [next(reports) for _ in jobs])
    with LiveJudge() as judge:
        admission = Admission(judge)
        if together:
            for finalist in reversed(finalists):
                admission.measure({GEMMS[0]: finalist})
            admission.memcheck()
        else:
            admission.admit({GEMMS[0]: finalists})
    assert (admission.table.entries[GEMMS[0]].kernel, admission.rejected) == (finalists[1].kernel, {})


def test_a_noisy_time_never_enters_a_table(tune, monkeypatch):
    measure = GpuJudge.measure
    monkeypatch.setattr(GpuJudge, "measure", lambda *arguments: replace(measure(*arguments), noisy=True))
    with LiveJudge() as judge:
        admission = Admission(judge)
        admission.admit({GEMMS[0]: [Finalist(SCHEDULE, "search")]})
    assert not admission.table.entries and "slow or shared" in admission.rejected[GEMMS[0]]


def test_a_missing_sanitizer_is_only_stated(tune, monkeypatch):
    def missing(jobs):
        raise NsightUnavailableError("it is not on the PATH")

    monkeypatch.setattr("cluster.tuning.admission.sanitize", missing)
    monkeypatch.setattr("cluster.tuning.tuner._SEARCHES_AT_ONCE", len(GEMMS))
    status, report, tuned = tune("--strategy", "random")
    assert (status, tuned, report["memcheck"]) == (0, GEMMS, "Memcheck did not run: it is not on the PATH.")


@pytest.mark.parametrize(
    ("strategy", "credits"),
    [
        ("policy", ["policy_schedule", "policy_source"]),
        ("refine", ["refine", "refine"]),
        ("agent", ["agent", "agent"]),
        ("bayes", ["search", "file"]),
    ],
)
def test_the_finder_has_the_credit(strategy, credits):
    finalists = [Finalist.of(each, strategy) for each in (Candidate.of(SCHEDULE, GEMMS[0]), Candidate("// mine"))]
    assert finalists == [Finalist(SCHEDULE, credits[0]), Finalist("// mine", credits[1])]
