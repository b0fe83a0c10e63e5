"""A tuned table: the fastest known kernel for each of some products on one card."""

import json
import math
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from hgemm.card import Card
from hgemm.files import check_version, publish, read_bytes
from hgemm.gemm import Gemm
from hgemm.predictor import Predictor
from hgemm.schedules import Schedule, parse_schedule
from hgemm.source import directives

FORMAT_VERSION = 2
MAX_FILE_BYTES = 256 << 20
SHIPPED_TABLES = Path(__file__).parent / "tables"

FoundBy = Literal["search", "policy_schedule", "policy_source", "refine", "agent", "file"]
Clock = Literal["device", "chain"]


@dataclass(frozen=True)
class Entry:
    kernel: Schedule | str
    """A schedule, or any other candidate's source."""
    found_by: FoundBy
    device_us: float
    baseline_us: float
    """cuBLASLt tuned, measured beside it."""
    clock: Clock = "device"
    """On the `chain` clock, both times include the small kernel that goes ahead of each product."""

    @property
    def speedup(self) -> float:
        return self.baseline_us / self.device_us

    def source(self, gemm: Gemm) -> str:
        return self.kernel if isinstance(self.kernel, str) else self.kernel.render(gemm)


def distance(first: Gemm, second: Gemm) -> float:
    """How many doublings of M, N and K lie between two shapes."""
    return abs(math.log2(first.m / second.m)) + abs(math.log2(first.n / second.n)) + abs(math.log2(first.k / second.k))


@dataclass
class Table:
    card: Card
    entries: dict[Gemm, Entry] = field(default_factory=dict)
    predictor: Predictor | None = None
    """For the products that have no entry."""
    restricted: bool = False
    """Its entries were measured on more SMs than `card` has."""

    @property
    def schedules(self) -> list[Schedule]:
        """The entries' schedules, less the shapes that some have compiled in, so that they can serve others."""
        return [replace(each.kernel, fixed=0) for each in self.entries.values() if isinstance(each.kernel, Schedule)]

    def offer(self, gemm: Gemm, entry: Entry) -> None:
        """Keeps whichever kernel did better against its own measurement of the baseline.

        Speedups on different clocks do not compare. There the `chain` clock's stands, as a model runs chains.
        """
        held = self.entries.get(gemm)
        if held is None or (entry.clock == "chain", entry.speedup) > (held.clock == "chain", held.speedup):
            self.entries[gemm] = entry

    def absorb(self, other: "Table") -> None:
        """Offers each of the other's entries, and takes its predictor if it has one."""
        self.predictor = other.predictor or self.predictor
        for gemm, entry in other.entries.items():
            self.offer(gemm, entry)

    def nearby(self, gemm: Gemm, count: int) -> list[tuple[Gemm, Schedule]]:
        """The closest tuned shapes whose schedules can also compute `gemm`, the closest first."""

        def remoteness(other: Gemm) -> float:
            details = (other.dtype != gemm.dtype) + (other.epilogue != gemm.epilogue)
            return distance(gemm, other) + (other.layout != gemm.layout) + details / 8

        found = []
        for other in sorted(self.entries, key=remoteness):
            kernel = self.entries[other].kernel
            if isinstance(kernel, Schedule) and kernel.why_illegal(gemm, self.card) is None:
                found.append((other, replace(kernel, fixed=0)))
                if len(found) == count:
                    break
        return found

    def allows(self, schedule: Schedule, gemm: Gemm) -> bool:
        """Whether a schedule may run without having been judged here.

        On part of a card, as under MPS, a block could wait for one that never starts. So no blocks may wait for one
        another there but a cluster of two, which fits the pair of SMs that is the least that can be given out.
        """
        if schedule.why_illegal(gemm, self.card):
            return False
        return not self.restricted or not (
            schedule.parameters.get("spread") or schedule.work(gemm, self.card).cluster > 2
        )

    def restricted_to(self, card: Card) -> "Table":
        """For the same model with fewer SMs. Only schedules can be shown to be safe, and no predictor holds."""
        part = Table(card, restricted=True)
        for gemm, entry in self.entries.items():
            if isinstance(entry.kernel, Schedule) and part.allows(entry.kernel, gemm):
                part.entries[gemm] = entry
        return part

    def to_bytes(self) -> bytes:
        """JSON with one entry a line, so that tables compare well."""
        rows = ",\n".join(json.dumps(_entry_to_json(gemm, self.entries[gemm])) for gemm in sorted(self.entries))
        version = max((_version_for(*each) for each in self.entries.items()), default=1)
        head = f'"version": {version}, "card": {json.dumps(asdict(self.card))}'
        tail = f',\n"predictor": {json.dumps(self.predictor.to_json())}' if self.predictor else ""
        return f'{{{head}, "entries": [\n{rows}\n]{tail}}}\n'.encode()

    def save(self, path: Path | str) -> None:
        publish(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: Path | str) -> "Table":
        """Raises `ValueError` if the file is not a table that this version can read."""
        data = read_bytes(Path(path), MAX_FILE_BYTES, "the table ")
        try:
            document = json.loads(data)
            check_version(document["version"], FORMAT_VERSION)
            card, entries = Card(**document["card"]), dict(map(_entry_from_json, document["entries"]))
            return cls(
                card, entries, Predictor.from_json(card, document["predictor"]) if "predictor" in document else None
            )
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"cannot read the table {path}: it is not JSON from `gemmsmith tune` ({error})") from None
        except ValueError as error:
            raise ValueError(f"cannot read the table {path}: {error}") from None
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a table from `gemmsmith tune`: {error!r}") from None


def shipped_tables() -> list[Table]:
    """Of every card, in the order of their files' names."""
    return [Table.load(path) for path in sorted(SHIPPED_TABLES.glob("*.json"))]


def table_for(card: Card, paths: Iterable[Path | str] = ()) -> Table:
    """The shipped entries for this model of card, overlaid with those of `paths`. It may be empty."""
    merged, given = Table(card), [Table.load(path) for path in paths]
    if given and card.name not in (names := [table.card.name for table in given]):
        warnings.warn(f"a table for {names[0]} is not used on {card.name}: run `gemmsmith tune` there", stacklevel=1)
    for table in [*shipped_tables(), *given]:
        if table.card.name == card.name:
            table = table.restricted_to(card) if card.sms < table.card.sms else table
            merged.entries |= table.entries
            merged.restricted |= table.restricted
            merged.predictor = table.predictor or merged.predictor
    return merged


def _version_for(gemm: Gemm, entry: Entry) -> int:
    """The oldest format that can hold an entry, so that earlier releases read every table that they can use."""
    kernel = entry.kernel
    if isinstance(kernel, str):
        newer = any("dependent" in line.text for line in directives(kernel))
    else:
        newer = not replace(kernel, fixed=0).is_listed
    return 2 if newer or gemm.epilogue != "none" or entry.clock != "device" else 1


def _entry_to_json(gemm: Gemm, entry: Entry) -> dict[str, Any]:
    return {
        "gemm": gemm.key,
        "source" if isinstance(entry.kernel, str) else "schedule": str(entry.kernel),
        "found_by": entry.found_by,
        "device_us": round(entry.device_us, 3),
        "baseline_us": round(entry.baseline_us, 3),
    } | ({} if entry.clock == "device" else {"clock": entry.clock})


def _entry_from_json(fields: dict[str, Any]) -> tuple[Gemm, Entry]:
    kernel = parse_schedule(fields["schedule"]) if "schedule" in fields else str(fields["source"])
    entry = Entry(kernel, fields["found_by"], fields["device_us"], fields["baseline_us"], fields.get("clock", "device"))
    known = entry.found_by in get_args(FoundBy) and entry.clock in get_args(Clock)
    if not known or min(entry.device_us, entry.baseline_us) <= 0:
        raise ValueError(f"the entry for {fields['gemm']} has a bad origin, clock or time")
    return Gemm.from_key(fields["gemm"]), entry
