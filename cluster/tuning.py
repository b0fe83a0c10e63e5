"""`tune` with any strategy but the sweep: every measurement is a full verdict, and goes to the archive."""

from collections.abc import Sequence

from cluster import kernel_options as options
from cluster.admission import Nominee
from cluster.strategy_options import Entrant
from hgemm.gemm import Gemm
from hgemm.schedules import parse_schedule
from reward.archive import Archive, Entry
from reward.records import Candidate, Judge, JudgeError
from reward.tasks import HgemmTask
from rollout.strategies.search import Search, Strategy, StrategyError

_SHAPES_AT_ONCE = 16  # The judge keeps their inputs on the card between the steps of a search.


def nominee_of(candidate: Candidate, by_policy: bool) -> Nominee:
    if candidate.schedule:
        return Nominee(parse_schedule(candidate.schedule), "policy_schedule" if by_policy else "search")
    return Nominee(candidate.source, "policy_source" if by_policy else "file")


def search_shapes(
    entrant: Entrant, gemms: Sequence[Gemm], budget: int, seed: int, judge: Judge, archive: Archive
) -> tuple[dict[Gemm, Nominee], dict[Gemm, str], str | None]:
    """Each shape's best kernel; why the others have none; and the fault that cut the strategy short, if one did."""
    searches = [Search(HgemmTask(gemm), budget, seed) for gemm in gemms]
    size, fault = entrant.batch or _SHAPES_AT_ONCE, None
    with entrant.start() as strategy:
        for first in options.progress(range(0, len(searches), size), "searching"):
            batch = searches[first : first + size]
            try:
                _run(strategy, batch, judge)
            except StrategyError as error:
                fault = str(error)
                break
            finally:
                archive.add(Entry(s.task, each.candidate, each.verdict) for s in batch for each in s.trials.values())
    nominees = {
        search.task.gemm: nominee_of(ranked[0].candidate, entrant.name == "policy")
        for search in searches
        if (ranked := search.ranked())
    }
    reasons = {
        search.task.gemm: search.stopped or fault or f"none of {len(search.trials)} candidates was correct"
        for search in searches
        if search.task.gemm not in nominees
    }
    return nominees, reasons, fault


def _run(strategy: Strategy, batch: Sequence[Search], judge: Judge) -> None:
    """A shape that the judge fails on, as one too large for the card, is set aside, and the rest go on."""
    try:
        strategy.run(batch, judge)
    except JudgeError as error:
        if len(batch) == 1:
            batch[0].stopped = options.last_line(error)
            return
        for search in batch:
            _run(strategy, [search], judge)
