"""Writes a table out as a wheel, as CUDA files, or as flashinfer-bench definitions, workloads and solutions."""

import base64
import hashlib
import io
import json
import re
import uuid
import zipfile
from pathlib import Path
from typing import Any

import hgemm
from cluster.console import note
from cluster.errors import as_usage_errors
from cluster.tuning.admission import Admission, ranked_of_run
from cluster.tuning.trained_policy import TrainedPolicy, live_judge
from hgemm.compiler import include_directories
from hgemm.files import publish
from hgemm.gemm import Gemm
from hgemm.table import Table

_PACKAGE = Path(hgemm.__file__).parent
_VERSION = "0.2.0"
# PyTorch's CUDA builds bring NVRTC and the CUDA headers.
_REQUIREMENTS = ("torch>=2.11", "cuda-bindings>=12.9; sys_platform == 'linux'", "cuda-pathfinder>=1.8.4", "numpy>=2")
_OWN_HEADER = re.compile(r"^#include <(hgemm/\w+\.cuh)>\n", re.MULTILINE)
_FLASHINFER_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
_FLASHINFER_ENTRY = """import sys
from pathlib import Path

sys.path.insert(0, folder := str(Path(__file__).parent))
import {package} as hgemm

sys.path.remove(folder)
hgemm.use_table(Path(__file__).with_name("table.json"))


def run(A, B, C):
    hgemm.matmul(A, B.T, out=C)
"""
# Where Python would take one copy of the package for another. The operators are named after the package.
_OWN_NAME = re.compile(r'(?<=from )hgemm(?=[. ])|(?<=import_module\(f")hgemm')


def read_table(source: str) -> Table:
    """A table's file, or a run's best kernels once they are checked and timed afresh."""
    if Path(source).is_file() or source.endswith(".json"):
        with as_usage_errors():
            return Table.load(source)
    finalists = ranked_of_run(source)
    with live_judge([TrainedPolicy.find(source)]) as judge:
        admission = Admission(judge)
        admission.admit(finalists)
    note(admission.memcheck_summary)
    for gemm, reason in admission.rejected.items():
        note(f"{gemm.shape} is left out: {reason}")
    return admission.table


def write_table(table: Table, directory: Path) -> list[Path]:
    table.save(path := directory / "table.json")
    return [path]


def _package_files(*suffixes: str) -> dict[str, bytes]:
    paths = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in suffixes)
    return {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}


def write_wheel(table: Table, directory: Path) -> list[Path]:
    """The `hgemm` package alone. The table's name sorts after the shipped ones, so its entries win."""
    files = _package_files(".py", ".cpp", ".cuh", ".csv", ".json", ".typed") | {
        "hgemm/tables/user.json": table.to_bytes()
    }
    # A version of its own for each content, so that pip replaces an earlier export.
    version = f"{_VERSION}+t{hashlib.sha256(b''.join(files.values())).hexdigest()[:8]}"
    info = f"hgemm-{version}.dist-info"
    metadata = [
        *("Metadata-Version: 2.4", "Name: hgemm", f"Version: {version}"),
        f"Summary: Half-precision matrix multiply kernels, tuned for {table.card.name}",
        *("License-Expression: Apache-2.0", "Requires-Python: >=3.11"),
        *(f"Requires-Dist: {requirement}" for requirement in _REQUIREMENTS),
    ]
    files[f"{info}/METADATA"] = "\n".join([*metadata, ""]).encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: gemmsmith\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/entry_points.txt"] = b"[vllm.general_plugins]\nhgemm = hgemm.vllm_plugin:register\n"
    record = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b'=').decode()},{len(data)}"
        for name, data in files.items()
    ]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    publish(path := directory / f"hgemm-{version}-py3-none-any.whl", buffer.getvalue())
    return [path]


def write_sources(table: Table, directory: Path) -> list[Path]:
    """One candidate file for each shape, and the headers that they include."""
    paths, wanted = [], set()
    for gemm, entry in table.entries.items():
        source = entry.source(gemm)
        times = f"{entry.device_us:.2f} us by the {entry.clock} clock, {entry.speedup:.2f} times cuBLASLt tuned"
        note = f"// {gemm.key} on {table.card.name}: {times}\n"
        paths.append(directory / f"{gemm.key.replace('/', '_')}.cu")
        publish(paths[-1], (note + source).encode(), durable=False)
        wanted |= set(_OWN_HEADER.findall(source))
    for header in (include_directories()[0] / "hgemm").glob("*.cuh") if wanted else ():
        publish(directory / "include" / "hgemm" / header.name, header.read_bytes())
    return paths


def write_flashinfer(table: Table, directory: Path) -> list[Path]:
    """A definition for each N and K, with M free, a workload for each tuned M, and a solution that carries `hgemm`."""
    groups: dict[tuple[int, int, str], Table] = {}
    for gemm, entry in table.entries.items():
        if (gemm.layout, gemm.accumulator, gemm.epilogue) == ("tn", "fp32", "none"):
            groups.setdefault((gemm.n, gemm.k, gemm.dtype), Table(table.card)).entries[gemm] = entry
    if not groups:
        raise ValueError("flashinfer-bench's GEMM is a plain A @ B.T, summed in fp32, and the table has no such entry")
    paths = []
    for (n, k, dtype), entries in groups.items():
        name = f"gemm_n{n}_k{k}" + ("" if dtype == "fp16" else f"_{dtype}")
        solution = _solution(name, table.card.name, _private_sources(entries))
        texts = {
            f"definitions/gemm/{name}.json": json.dumps(_definition(name, n, k, _FLASHINFER_TYPES[dtype]), indent=2),
            f"solutions/gemm/{name}/gemmsmith_{name}.json": json.dumps(solution, indent=2),
            f"workloads/gemm/{name}.jsonl": "".join(
                f"{json.dumps(_workload(name, g))}\n" for g in sorted(entries.entries)
            ),
        }
        for relative, text in texts.items():
            paths.append(directory / relative)
            publish(paths[-1], text.encode(), durable=False)
    return paths


def _private_sources(table: Table) -> dict[str, str]:
    """`hgemm` under a name of its own, so that solutions in one process share no code, table or operator."""
    files, entries = _package_files(".py", ".cpp", ".cuh"), table.to_bytes()
    package = f"hgemm_{hashlib.sha256(b''.join([*files.values(), entries])).hexdigest()[:12]}"
    sources = {path.replace("hgemm", package, 1): _OWN_NAME.sub(package, data.decode()) for path, data in files.items()}
    # Its own text gives the native launcher, which keeps the kernels that it has run, a build of its own.
    sources[f"{package}/native.cpp"] += f"// {package}\n"
    return sources | {"main.py": _FLASHINFER_ENTRY.format(package=package), "table.json": entries.decode()}


def _workload(name: str, gemm: Gemm) -> dict[str, Any]:
    inputs = {"A": {"type": "random"}, "B": {"type": "random"}}
    workload = {"uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, gemm.key)), "axes": {"M": gemm.m}, "inputs": inputs}
    return {"definition": name, "workload": workload, "solution": None, "evaluation": None}


def _definition(name: str, n: int, k: int, dtype: str) -> dict[str, Any]:
    return {
        "name": name,
        "op_type": "gemm",
        "axes": {"M": {"type": "var"}, "N": {"type": "const", "value": n}, "K": {"type": "const", "value": k}},
        "inputs": {"A": {"shape": ["M", "K"], "dtype": dtype}, "B": {"shape": ["N", "K"], "dtype": dtype}},
        "outputs": {"C": {"shape": ["M", "N"], "dtype": dtype}},
        "reference": "def run(A, B):\n    return A @ B.T\n",
    }


def _solution(name: str, card: str, sources: dict[str, str]) -> dict[str, Any]:
    return {
        "name": f"gemmsmith_{name}",
        "definition": name,
        "author": "gemmsmith",
        "spec": {
            "language": "python",
            "target_hardware": [card],
            "entry_point": "main.py::run",
            "dependencies": ["cuda-bindings", "cuda-pathfinder"],
            "destination_passing_style": True,
        },
        "sources": [{"path": path, "content": content} for path, content in sources.items()],
    }
