"""An installation with no bytecode, in real processes."""

import os
import py_compile
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import subprocess, sys
from cluster.bytecode import keep_bytecode
keep_bytecode(["large", "not_installed"])
import large
subprocess.run([sys.executable, "-c", "import for_a_child"], check=True)
"""


@pytest.mark.parametrize(
    ("compiled", "own_prefix", "kept"), [(False, False, True), (True, False, False), (False, True, False)]
)
def test_bytecode_goes_to_the_cache_only_where_there_would_be_none(tmp_path, compiled, own_prefix, kept):
    (site := tmp_path / "site").mkdir()
    for name in ("large", "for_a_child"):
        (site / f"{name}.py").write_text("")
    if compiled:
        py_compile.compile(site / "large.py", site / f"__pycache__/large.{sys.implementation.cache_tag}.pyc")
    before = set(site.rglob("*"))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), str(Path(__file__).parents[2])]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONPYCACHEPREFIX": str(tmp_path / "own") * own_prefix,
        "HGEMM_CACHE_DIR": str(tmp_path / "cache"),
    }
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    written = {path.name.partition(".")[0] for path in (tmp_path / "cache").rglob("*.pyc")}
    assert written & {"large", "for_a_child"} == ({"large", "for_a_child"} if kept else set())
    assert set(site.rglob("*")) == before
