"""Reads lists of shapes: the built-in suites, `MxNxK` values, and files as people save them."""

import csv
import itertools
import json
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hgemm.files import read_text
from hgemm.gemm import Gemm

GRID_SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 12288, 16384)

_LISTS = {name: Path(__file__).parent / "data" / f"{name}_shapes.csv" for name in ("llm", "test", "validation")}
_RAGGED_SHARE = 0.3
_MOST_DRAWS_A_SHAPE = 1000
_LOOKS_LIKE_SHAPE = re.compile(r"[-+\d.\s]+([x_*\u00d7][-+\d.\s]*)+", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,12})(?:[.,]0{1,2})?")
_SCIENTIFIC = re.compile(r"[0-9](\.[0-9]*)?e\+?[0-9]{1,2}", re.IGNORECASE)
_COMMENT = re.compile(r"^[ \t]*(#|//|```).*", re.MULTILINE)
_TOTAL = re.compile(r"\W*(grand )?(totals?|sum|average|mean)\b", re.IGNORECASE)
_SHAPE_COLUMNS = ("mnk", "shape", "mxnxk")
_DELIMITERS = "\t;,|"


def read_shapes(specs: Sequence[str]) -> list[Gemm]:
    """The shapes that `specs` name, in order and without repeats. Each is a suite's name, `MxNxK` or a file."""
    return list(dict.fromkeys(gemm for spec in specs for gemm in _read_spec(spec)))


def draw_shapes(count: int, rng: random.Random, max_volume: int, taken: Iterable[Gemm] = ()) -> list[Gemm]:
    """Distinct shapes with log-uniform sides, apart from `taken`. N and K are multiples of 8, and so are most M."""

    def side(least: int, step: int) -> int:
        return step * round(math.exp(rng.uniform(math.log(least), math.log(GRID_SIZES[-1]))) / step)

    avoided, drawn = set(taken), list[Gemm]()
    for _ in range(_MOST_DRAWS_A_SHAPE * count):
        gemm = Gemm(side(16, 1 if rng.random() < _RAGGED_SHARE else 8), side(64, 8), side(64, 8))
        if gemm.volume <= max_volume and gemm not in avoided:
            avoided.add(gemm)
            drawn.append(gemm)
            if len(drawn) == count:
                return drawn
    raise ValueError(f"too few shapes have an M*N*K of at most {max_volume}: raise it")


def _read_spec(spec: str) -> list[Gemm]:
    if spec.lower() == "grid":
        return [Gemm(m, n, k) for m, n, k in itertools.product(GRID_SIZES, repeat=3)]
    path = _LISTS.get(spec.lower()) or Path(spec).expanduser()
    values = [value for value in spec.split(",") if value.strip()]
    if values and all(_LOOKS_LIKE_SHAPE.fullmatch(value) for value in values):
        return [Gemm.parse(value) for value in values]
    try:
        text = read_text(path)
    except ValueError as error:
        raise ValueError(f"{error}. Give grid, llm, test, validation, MxNxK values or a file of shapes") from None
    try:
        return parse_shapes(text)
    except ValueError as error:
        raise ValueError(f"{spec}: {error}") from None


def parse_shapes(text: str) -> list[Gemm]:
    """Reads JSON, a table with a header, or one shape a line."""
    if text.startswith("PK\x03\x04"):
        raise ValueError("it is a workbook or a zip file: save the sheet as CSV")
    text = _COMMENT.sub("", text)
    is_json = re.match(r'\s*(\{|\[\s*[-\[\]{"\d])', text)
    shapes = list(_from_json(text) if is_json else _from_lines(text))
    if not shapes:
        raise ValueError("it holds no shapes: write one MxNxK a line, or a table with columns m, n and k")
    return shapes


def _from_json(text: str) -> Iterator[Gemm]:
    try:
        document = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"bad JSON: {error}") from None
    if isinstance(document, dict):
        document = {key.lower(): value for key, value in document.items()}.get("shapes", [document])
    for number, entry in enumerate(document if isinstance(document, list) else [document], 1):
        try:
            if isinstance(entry, dict):
                names = [name.strip().lower() for name in entry]
                columns = _find_columns(names)
                if columns is None:
                    raise ValueError("it needs the keys m, n and k")
                entry = [list(entry.values())[column] for column in columns]
            yield _from_cells([str(cell) for cell in entry] if isinstance(entry, list) else [str(entry)])
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None


def _from_lines(text: str) -> Iterator[Gemm]:
    lines = [
        (number, line)
        for number, line in enumerate(text.replace("\0", "").splitlines(), 1)
        if line.strip(_DELIMITERS + ' "\u00a0') and not _TOTAL.match(line)
    ]
    columns: list[int] | None = None
    header: list[str] = []
    delimiter, started = "", False
    has_header = any(_as_header(line) for _, line in lines)
    previous = 0, ""
    for number, line in lines:
        try:
            if found := _as_header(line):
                header, delimiter = found
                columns = _find_columns(header)
            elif columns is not None:
                cells = _split(line, delimiter)
                if max(columns) >= len(cells) or any(cells[len(header) :]):
                    raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
                yield _from_cells([cells[column] for column in columns])
            elif not (started or _is_data(line, has_header)):
                previous = number, line
            else:
                if not started and _names_other_columns(previous[1], line):
                    number = previous[0]
                    raise ValueError("it does not say which column is which: name them m, n and k")
                started = True
                line = line.partition("#")[0]
                cells = _split(line, next((mark for mark in _DELIMITERS if mark in line), ""))
                yield _from_cells([line] if _LOOKS_LIKE_SHAPE.fullmatch(line) else [cell for cell in cells if cell])
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None


def _is_data(line: str, has_header: bool) -> bool:
    """Tells the first shape from a title. Above a header, only a whole shape counts."""
    if has_header:
        return _LOOKS_LIKE_SHAPE.fullmatch(line) is not None
    return re.match(r'[\s",;|]*[-+]?\d', line) is not None or re.search(r"\d[x_]\d+[x_]\d", line, re.I) is not None


def _names_other_columns(above: str, first: str) -> bool:
    """Whether a table has a header that is not ours, so that taking its columns as M, N and K would be a guess."""
    marks = (mark for mark in _DELIMITERS if mark in first)
    return any(sum(map(bool, _split(above, mark))) >= 3 for mark in marks)


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if delimiter else line.split()
    except csv.Error:  # A cell of over 128 KiB.
        cells = [line]
    return [cell.strip() for cell in cells]


def _as_header(line: str) -> tuple[list[str], str] | None:
    """A header's names and its delimiter. A lone `shape` heading is not one: it reads as a title."""
    for delimiter in _DELIMITERS:
        names = _split(line.lower(), delimiter) if delimiter in line else []
        if {"m", "n", "k"} <= set(names) or set(_SHAPE_COLUMNS) & set(names):
            return names, delimiter
    names = line.lower().split()
    return (names, "") if {"m", "n", "k"} <= set(names) and not re.search(r"\d", line) else None


def _find_columns(names: list[str]) -> list[int] | None:
    for wanted in (("m", "n", "k"), *((name,) for name in _SHAPE_COLUMNS)):
        if all(name in names for name in wanted):
            if repeated := [name for name in wanted if names.count(name) > 1]:
                raise ValueError(f"two columns are named {repeated[0]}: rename one")
            return [names.index(name) for name in wanted]
    return None


def _from_cells(cells: Sequence[str]) -> Gemm:
    if len(cells) == 1:
        return Gemm.parse(cells[0])
    if len(cells) != 3:
        raise ValueError(f"expected M, N and K but found {len(cells)} values: name the columns m, n and k in a header")
    m, n, k = map(_size, cells)
    return Gemm(m, n, k)


def _size(cell: str) -> int:
    if _SCIENTIFIC.fullmatch(cell) and float(cell).is_integer():  # As NumPy saves whole numbers.
        return int(float(cell))
    match = _WHOLE_NUMBER.fullmatch(cell)
    if not match:
        raise ValueError(f"{cell[:40]!r} is not a size: write a whole number without separators")
    return int(match[1])
