"""The work of `tune`: search, admit the winners, and save the table, a batch at a time."""

import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from cluster.console import note, progress
from cluster.errors import UsageError, as_usage_errors
from cluster.tuning.admission import PLACES, Admission, Finalist
from cluster.tuning.strategies import SearchContext, StrategyOptions, StrategySpec, merged_tables
from cluster.tuning.trained_policy import TrainedPolicy, live_judge
from configs.reward import JudgeConfig
from hgemm.card import detect_card
from hgemm.gemm import Gemm
from hgemm.schedules import Schedule, adapted, parse_schedule
from hgemm.table import Clock, Table, shipped_tables, table_for
from reward.archive import Archive, Entry
from reward.judge import LiveJudge
from reward.quarantine import FOLDER_NAME, HaltError, Quarantine
from reward.records import JudgeError, last_line
from reward.replay import Replay
from reward.tasks import HgemmTask
from rollout.strategies.search import Search, Strategy, StrategyError, legal_space
from rollout.strategies.sweep import Sweep

Suggestions = Mapping[Gemm, Sequence[Finalist]]

_POLICY_SEEDS = 4
_SEARCHES_AT_ONCE = 16  # The judge keeps their inputs on the card between the steps of a search.
_SHAPES_A_SAVE = 128  # Each save costs a start of memcheck and of the GPU's worker.


@contextmanager
def open_tuner(
    out: Path,
    options: StrategyOptions,
    families: Sequence[str] | None,
    shared_kib: int | None,
    policy: TrainedPolicy | None,
    clock: Clock,
    cautious: bool,
) -> Iterator["Tuner"]:
    with as_usage_errors():
        earlier = Table.load(out) if out.exists() else None
    card = detect_card()
    if earlier and earlier.card.name != card.name:
        raise UsageError(f"{out} was tuned on {earlier.card.name}, and this is {card.name}: choose another --out")
    table = replace(earlier, card=card) if earlier else Table(card)
    known = merged_tables(options.tables, card) if options.tables else table_for(card)
    known.entries |= table.entries
    if shared_kib:
        card = replace(card, shared_bytes=min(card.shared_bytes, shared_kib << 10))
    space, narrowed = legal_space(card, families), bool(families or shared_kib)
    context = SearchContext(card, space, narrowed, known, out.with_suffix(".transcripts"), options)
    with as_usage_errors():
        archive = Archive(out.with_suffix(".archive.sqlite"))
    with archive, _judge_for(out, policy, options.workers, clock, cautious) as judge:
        yield Tuner(judge, archive, table, out, context)


def _judge_for(out: Path, policy: TrainedPolicy | None, workers: int, clock: Clock, cautious: bool) -> LiveJudge:
    if not cautious:
        return live_judge([policy] if policy else [], workers, clock)
    folder = policy.run.path / FOLDER_NAME if policy else out.with_suffix(f".{FOLDER_NAME}")
    if any(folder.glob("*.cu")):
        raise HaltError(f"{folder} holds a kernel that faulted: find the cause, and then move it away")
    config = JudgeConfig(require_dry_run=True, max_device_faults=0)
    return LiveJudge(config, workers=workers, quarantine=Quarantine(folder, 0), clock=clock)


class Tuner:
    """Adds to `table`, which is kept at `out`. A search that is cut short still has its best kernels admitted."""

    def __init__(self, judge: LiveJudge, archive: Archive, table: Table, out: Path, context: SearchContext) -> None:
        self.admission, self.table, self.context = Admission(judge), table, context
        self._judge, self._archive, self._out = judge, archive, out

    def screen(self, batches: Sequence[tuple[Gemm, Sequence[Schedule]]]) -> Iterable[Mapping[Schedule, float]]:
        """What a `Sweep` times its schedules with."""
        start = time.monotonic()
        times = self._judge.screen([(HgemmTask(gemm), schedules) for gemm, schedules in batches])
        yield from progress(times, "searching", len(batches))
        count = sum(len(schedules) for _, schedules in batches)
        note(f"timed {count} schedules on {len(batches)} shapes in {time.monotonic() - start:.0f} s")

    def sweep(
        self,
        sweep: Sweep,
        gemms: Sequence[Gemm],
        rounds: int,
        refinements: int,
        policy: TrainedPolicy | None,
        from_run: Suggestions,
    ) -> None:
        """Searches the shapes together, as they share what they find. A run's kernels and first answers take part."""
        context = self.context
        suggestions = {gemm: list(from_run.get(gemm, ())) for gemm in gemms}
        if policy and not policy.exists:
            note(f"{policy.weights} holds no policy yet, so only the run's kernels take part")
        elif policy:
            only = context.space if context.narrowed else None
            with policy.start(context.card, context.options.model.device, only) as started:
                for task, candidates in started.first_answers(list(map(HgemmTask, gemms)), _POLICY_SEEDS).items():
                    suggestions[task.gemm] += [Finalist.of(candidate, "policy") for candidate in candidates]
        known = _with_a_like_cards(context.table)
        seeds = {gemm: _seeds(gemm, known) for gemm in gemms}
        for gemm, finalists in suggestions.items():
            seeds[gemm] += [finalist.kernel for finalist in finalists if isinstance(finalist.kernel, Schedule)]
        with _followed_by(partial(self._keep_sweep, sweep, suggestions)):
            sweep.start(gemms, _known_schedules(known, from_run), seeds)
            for _ in range(rounds):
                sweep.improve()
            for _ in range(refinements):
                sweep.refine(chained=self._judge.clock == "chain")
            sweep.specialise()

    def search(self, spec: StrategySpec, gemms: Sequence[Gemm], budget: int, seed: int) -> str | None:
        """Every measurement is a full verdict. Returns the fault that cut the strategy short, if one did."""
        searches = [Search(HgemmTask(gemm), budget, seed) for gemm in gemms if self.context.space(gemm)]
        size = spec.batch or _SEARCHES_AT_ONCE
        with spec.start() as strategy:
            for first in range(0, len(searches), size):
                batch = searches[first : first + size]
                note(f"searching shapes {first + 1} to {first + len(batch)} of {len(searches)}")
                try:
                    with _followed_by(partial(self._keep_searches, batch, spec.name)):
                        self._run(strategy, batch)
                except StrategyError as error:
                    unfinished = (search for search in searches[first:] if not search.ranked())
                    self.admission.rejected |= {each.task.gemm: each.stopped or str(error) for each in unfinished}
                    return str(error)
        return None

    def _run(self, strategy: Strategy, batch: Sequence[Search]) -> None:
        """A shape that the judge fails on, as one too large for the card, is set aside, and the rest go on."""
        try:
            strategy.run(batch, self._judge)
        except JudgeError as error:
            if len(batch) == 1:
                batch[0].stopped = last_line(error)
                return
            for search in batch:
                self._run(strategy, [search])

    def _keep_searches(self, batch: Sequence[Search], strategy: str) -> None:
        self._archive.add(Entry(s.task, each.candidate, each.verdict) for s in batch for each in s.trials.values())
        winners = {}
        for search in batch:
            if ranked := search.ranked():
                winners[search.task.gemm] = [Finalist.of(each.candidate, strategy) for each in ranked[:PLACES]]
            else:
                reason = search.stopped or f"none of {len(search.trials)} candidates was correct"
                self.admission.rejected[search.task.gemm] = reason
        self._archive.add(self.admission.admit(winners))
        self._save()

    def _keep_sweep(self, sweep: Sweep, suggestions: Suggestions) -> None:
        gemms = sorted(suggestions, key=lambda gemm: gemm.volume)  # Memcheck then meets a cubin where it is quickest.
        for first in range(0, len(gemms), _SHAPES_A_SAVE):
            batch = gemms[first : first + _SHAPES_A_SAVE]
            self._keep({gemm: _finalists(sweep.best.get(gemm), suggestions[gemm]) for gemm in batch})
        if failed := [gemm for gemm in sweep.unrefined if gemm not in self.admission.table.entries]:
            for gemm in failed:
                note(f"{gemm.key} tries its best from before refining: {self.admission.rejected.get(gemm)}")
            self._archive.add(self.admission.admit({g: [Finalist(sweep.unrefined[g], "search")] for g in failed}))
            self._save()

    def _keep(self, finalists: Suggestions) -> None:
        admission = self.admission
        for place in range(max(map(len, finalists.values()), default=0)):
            entering = {gemm: each[place] for gemm, each in finalists.items() if place < len(each)}
            self._archive.add(admission.measure(entering))
        admission.duel(finalists)
        admission.memcheck()
        for gemm in admission.duels.keys() & finalists.keys() & admission.table.entries.keys():
            # The search has timed the table's own schedule too, so what beat its winner has beaten that.
            entry, earlier = admission.table.entries[gemm], self.table.entries.get(gemm)
            if isinstance(entry.kernel, str) and earlier and isinstance(earlier.kernel, Schedule):
                self.table.entries[gemm] = entry
        self._save()

    def _save(self) -> None:
        if self.admission.table.entries:
            self.table.absorb(self.admission.table)
            self.table.save(self._out)


@contextmanager
def _followed_by(keep: Callable[[], None]) -> Iterator[None]:
    """SIGTERM, as from a batch scheduler, ends the search as Ctrl-C does. After a halt, nothing more may run."""
    previous, halted = signal.signal(signal.SIGTERM, signal.default_int_handler), False
    try:
        yield
    except KeyboardInterrupt:
        note("checking and saving the best kernels so far; Ctrl-C again gives them up")
        raise
    except HaltError:
        halted = True
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
        if not halted:
            keep()


def _with_a_like_cards(known: Table) -> Table:
    """Where a card has no entry of its own, it starts from the schedules that won on others of its architecture."""
    card = known.card
    others = (table for table in shipped_tables() if table.card.name != card.name and table.card.arch == card.arch)
    alike = {gemm: entry for table in others for gemm, entry in table.entries.items()}
    return Table(card, alike | known.entries)


def _seeds(gemm: Gemm, known: Table) -> list[Schedule]:
    """The nearest tuned shapes' schedules, and those of the plain product changed as the epilogue needs."""
    plain = [each for _, each in known.nearby(replace(gemm, epilogue="none"), 2)] if gemm.epilogue != "none" else []
    changed = (adapted(each, gemm, known.card) for each in plain)
    return [*(each for _, each in known.nearby(gemm, 2)), *filter(None, changed)]


def _finalists(best: Schedule | None, suggested: Sequence[Finalist]) -> list[Finalist]:
    """The sweep's winner, and the files that it cannot time. A run has the credit if it suggested the winner."""
    files = [each for each in dict.fromkeys(suggested) if isinstance(each.kernel, str)]
    if best is None:
        return files
    origins = (each.found_by for each in suggested if each.kernel in (best, replace(best, fixed=0)))
    return [Finalist(best, next(origins, "search")), *files]


def _known_schedules(table: Table, from_run: Suggestions) -> list[Schedule]:
    """Those that have been among the best somewhere."""
    others = [ranked[0].kernel for ranked in from_run.values() if isinstance(ranked[0].kernel, Schedule)]
    for times in (recorded.device_us for recorded in Replay.load().timings.values()):
        others += map(parse_schedule, sorted(times, key=times.__getitem__)[:5])
    return table.schedules + [replace(schedule, fixed=0) for schedule in others]
