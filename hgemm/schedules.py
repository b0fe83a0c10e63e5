"""Reading, listing, drawing and varying schedules."""

import itertools
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache

from hgemm.card import Card
from hgemm.families.base import Schedule
from hgemm.families.direct import Direct
from hgemm.families.hopper import Hopper
from hgemm.families.portable import Portable
from hgemm.fitted_tiles import fitted_schedules
from hgemm.gemm import Gemm

__all__ = [
    "FAMILIES",
    "Schedule",
    "adapted",
    "draw_schedule",
    "legal_schedules",
    "neighbours",
    "parse_schedule",
    "refinements",
]

FAMILIES: dict[str, type[Schedule]] = {"hopper": Hopper, "portable": Portable, "direct": Direct}

_SETTING = re.compile(r"([a-z]+)=([0-9]{1,6})")
_ENOUGH_STAGES, _MOST_SHORT_STAGES = 4, 8
_DRAWS_BEFORE_LISTING = 32
_FITTED_TRIED = 4


def parse_schedule(text: str) -> Schedule:
    """Reads a line such as `direct m=16 n=8 k=64 wide=1 deep=4 split=1`. Parameters may come in any order."""
    name, *words = text.split() or [""]
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name[:40]!r}: a schedule starts with one of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    values: dict[str, int] = {}
    for word in words:
        match = _SETTING.fullmatch(word)
        if not match or match[1] not in (*family.CHOICES, *family.OPTIONS):
            raise ValueError(f"cannot read {word[:40]!r}: {name} takes NAME=INTEGER for {', '.join(family.CHOICES)}")
        if match[1] in values:
            raise ValueError(f"{match[1]} is given twice: give it once")
        values[match[1]] = int(match[2])
    if missing := [parameter for parameter in family.CHOICES if parameter not in values]:
        raise ValueError(f"{name} also needs {', '.join(missing)}")
    return family(**values)


@cache
def _buildable(name: str, card: Card) -> tuple[Schedule, ...]:
    """Most rows fail whatever their last parameter is, so its easiest value is tried first, with memory to spare."""
    family: Callable[..., Schedule] = FAMILIES[name]
    *leading, last = FAMILIES[name].CHOICES.values()
    roomy = replace(card, shared_bytes=sys.maxsize)
    easiest = ((row, family(*row, last[0])) for row in itertools.product(*leading))
    rows = (row for row, schedule in easiest if schedule.why_unbuildable(roomy) is None and schedule.is_listed)
    schedules = (family(*row, value) for row in rows for value in last)
    return tuple(schedule for schedule in schedules if schedule.why_unbuildable(card) is None)


def legal_schedules(gemm: Gemm, card: Card) -> list[Schedule]:
    """Every listed schedule that can compute `gemm` on `card`, in a fixed order."""
    return [
        schedule for name in FAMILIES for schedule in _buildable(name, card) if schedule.why_unfit(gemm, card) is None
    ]


def neighbours(schedule: Schedule, gemm: Gemm, card: Card) -> list[Schedule]:
    """The legal listed schedules one move away, each with fewer stages if it needs the room.

    A move is one step in one parameter, a trade of tile size against split that keeps the number of blocks, or one of
    the family's own leaps.
    """
    start = schedule.listed()
    now = start.parameters
    moves = [
        {name: value}
        for name, choices in schedule.CHOICES.items()
        for value in choices[max(0, choices.index(now[name]) - 1) : choices.index(now[name]) + 2]
    ]
    for side in "mn":
        moves += [{side: int(now[side] * factor), "split": int(now["split"] * factor)} for factor in (0.5, 2)]
    fewer = [{"stages": count} for count in reversed(schedule.CHOICES.get("stages", ())) if count < now["stages"]]
    found = []
    for move in [*moves, *start.leaps()]:
        if all(value in schedule.CHOICES[name] for name, value in move.items()):
            tries = (type(schedule)(**now | move | change) for change in ({}, *fewer))
            legal = (each for each in tries if each.why_illegal(gemm, card) is None and each.is_listed)
            found.append(next(legal, schedule))
    return [each for each in dict.fromkeys(found) if each != schedule]


def _moved(schedule: Schedule, move: Mapping[str, int], gemm: Gemm, card: Card) -> Iterator[Schedule]:
    """The legal results of a move, with ever fewer stages."""
    stages = {**schedule.parameters, **move}.get("stages")
    for change in [{"stages": count} for count in range(stages, 1, -1)] if stages else [{}]:
        with suppress(ValueError):  # The family has no such value.
            if (moved := replace(schedule, **{**move, **change})).why_illegal(gemm, card) is None:
                yield moved


def _chained(schedule: Schedule, level: int, gemm: Gemm, card: Card) -> Iterator[Schedule]:
    """As it is, and with the most stages that leave room for a second block: shorter ones too, if those are few."""
    now = schedule.parameters
    move = {"chained": level} | {name: 0 for name in schedule.options if name in ("eager", "dual")}
    for change in [move | {"spread": 0}, move | {"spread": 1}] if now.get("spread") == 2 else [move]:
        yield from itertools.islice(_moved(schedule, change, gemm, card), 1)
        for step in ({}, {"k": now["k"] // 2, "stages": _MOST_SHORT_STAGES}) if "stages" in now else ():
            roomy = (each for each in _moved(schedule, change | step, gemm, card) if each.leaves_room(gemm, card))
            if found := next(roomy, None):
                yield found
                if found.parameters["stages"] >= _ENOUGH_STAGES:
                    break


def refinements(schedule: Schedule, gemm: Gemm, card: Card, chained: bool = False) -> list[Schedule]:
    """The legal variations that `neighbours` leaves out: finer sizes, and each option. They keep its other options.

    With `chained` they include dependent launches, also with few enough stages for two blocks to share an SM. All are
    trimmed where they reach past the product, and hastened where they can be, or they would lose for that alone.
    """
    start = replace(schedule, **{name: 0 for name in schedule.options if name == "eager"})  # It rules out some moves.
    moves = [{}, *start.refining_moves(gemm, card)]
    if schedule.options:  # An option may change which of its neighbours is best.
        moves += [each.parameters for each in neighbours(schedule, gemm, card)]
    found = [next(_moved(start, move, gemm, card), start).hastened(card) for move in moves]
    found += fitted_schedules(gemm, card)[:_FITTED_TRIED]
    if chained:
        found += [each for level in (1, 2) for each in _chained(schedule, level, gemm, card)]
    return [each for each in dict.fromkeys(each.trimmed(gemm) for each in found) if each != schedule]


def adapted(schedule: Schedule, gemm: Gemm, card: Card) -> Schedule | None:
    """A schedule of the plain product, changed as little as `gemm`'s epilogue needs. None if that is not little."""
    moves = ({}, *schedule.adaptations(gemm))
    return next((each for move in moves for each in _moved(schedule, move, gemm, card)), None)


def draw_schedule(gemm: Gemm, card: Card, rng: random.Random) -> Schedule:
    """A legal listed schedule at random: first a family, then one of its schedules, each uniformly."""
    for name in rng.sample(list(FAMILIES), len(FAMILIES)):
        pool = _buildable(name, card)
        for schedule in rng.choices(pool, k=_DRAWS_BEFORE_LISTING) if pool else ():
            if schedule.why_unfit(gemm, card) is None:
                return schedule
        if legal := [schedule for schedule in pool if schedule.why_unfit(gemm, card) is None]:
            return rng.choice(legal)
    raise ValueError(f"no schedule can compute {gemm.shape} on {card.name}: it needs compute capability 8.0 or later")
