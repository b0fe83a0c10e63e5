"""Small changes to the real families, and an oracle for those that pass which shares nothing with the judge."""

import random
import re

import numpy as np

from hgemm.compiler import include_directories
from hgemm.launcher import BoundCall, Module

CHANGES = [
    (r"(?<![\w.%#\[<-])(\d+)(?![\w.>])", lambda match: str(int(match[1]) // 2)),
    *((re.escape(old), new) for old, new in [(" + ", " - "), (" += ", " = "), (" / ", " % "), (" < ", " <= ")]),
    *((re.escape(old), new) for old, new in [(" * ", " + "), (" % ", " / "), (" && ", " || "), (" ^ ", " | ")]),
    *((rf"\b{old}\b", new) for old, new in [("row", "column"), ("column", "row"), ("low", "high")]),
    *((rf"\.{old}\b", f".{new}") for old, new in ["xy", "yx", "zw", "wz"]),
]
# Loops and synchronisation stay as they are, and waits are bounded, so that no mutant should run for ever.
UNTOUCHED = re.compile(
    r"^\s*(//|#|\")|\b(steps?|for|while|constexpr|template|using|asm|ring|workers|arrived|warp >=?|kWarps)\b"
)
UNTOUCHED_HEADERS = ("barrier", "pipeline", "wgmma", "tma")
ENDLESS_WAIT = '"@!done bra again; }"'
BOUNDED_WAIT = '"@done bra out; mov.u64 now, %%clock64; setp.lt.u64 done, now, limit; @done bra again; trap; out: }"'
START_CLOCK = '"{ .reg .pred done; .reg .u64 now, limit; mov.u64 limit, %%clock64; add.u64 limit, limit, 200000000;\\n"'


def flatten(source, seen, header=None):
    """(header, line) for the source with the project's headers written out."""
    for line in source.splitlines():
        if not (included := re.fullmatch(r"#include <hgemm/(\w+)\.cuh>", line)):
            yield header, line.replace("#pragma once", "")
        elif included[1] not in seen:
            seen.add(included[1])
            text = (include_directories()[0] / "hgemm" / f"{included[1]}.cuh").read_text()
            text = text.replace('"{ .reg .pred done;\\n"', START_CLOCK).replace(ENDLESS_WAIT, BOUNDED_WAIT)
            yield from flatten(text, seen, included[1])


def mutate(source, count, seed):
    """The flattened source, and `count` mutants of it by a description of each."""
    headers, lines = zip(*flatten(source, set()), strict=True)
    mutants = {}
    for index, line in enumerate(lines):
        if headers[index] in (None, *UNTOUCHED_HEADERS) or UNTOUCHED.search(line):
            continue
        for pattern, new in CHANGES:
            for match in re.finditer(pattern, line.partition("//")[0]):
                changed = line[: match.start()] + (new(match) if callable(new) else new) + line[match.end() :]
                mutants[f"{headers[index]}: {changed.strip()}"] = (index, changed)
    chosen = random.Random(seed).sample(sorted(mutants.items()), min(count, len(mutants)))
    return "\n".join(lines), {name: "\n".join([*lines[:at], new, *lines[at + 1 :]]) for name, (at, new) in chosen}


def output_of(gemm, build):
    """The bits of C on fixed random inputs."""
    import cupy

    rng = np.random.default_rng(0)
    a, b = (cupy.asarray(rng.standard_normal(gemm.dims[name]).astype(np.float16)) for name in "AB")
    c, workspace = cupy.zeros(gemm.dims["C"], np.uint16), cupy.zeros(build.plan.workspace_bytes + 16, np.uint8)
    module = Module(build.cubin)
    functions = [module.function(launch) for launch in build.plan.launches]
    BoundCall(build.plan, functions, tuple(buffer.data.ptr for buffer in (a, b, c, workspace)))()
    return c.get()
