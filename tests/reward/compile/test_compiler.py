"""Refusals and limits, with the real NVRTC."""

import contextlib
import os
import re
import signal
import threading
import time

import psutil
import pytest

from configs.reward import JudgeConfig
from hgemm.card import H100
from hgemm.compiler import include_directories
from reward.child import Child
from reward.compile.compiler import Build, Compiler
from reward.compile.sandbox.screening import MAX_LOG_CHARACTERS, MAX_SOURCE_CHARACTERS, trim_log, why_refused
from reward.records import Candidate, JudgeError
from tests.hgemm.samples import SAMPLES
from tests.reward.suite import CASES, HAZARDOUS, TASK, scheduled

LAUNCH = "// launch: gemm grid=1 block=1\n"
EMPTY = 'extern "C" __global__ void gemm() {}\n'
PRIVATE = "words_from_a_private_file"
# Doubles thirty times as the preprocessor expands it.
HUGE = "#define X0 1+\n" + "".join(f"#define X{i + 1} X{i} X{i}\n" for i in range(30)) + "int x = X30 0;\n"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HGEMM_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def compiler():
    with Compiler(H100, JudgeConfig(), workers=2) as shared:
        yield shared


def verdict_of(compiler, code):
    outcome = compiler.compile(TASK, Candidate(LAUNCH + code), dry_run=False)
    return outcome.verdict if isinstance(outcome, Build) else outcome


def compiler_processes():
    return [child for child in psutil.Process().children() if "CompileService" in " ".join(child.cmdline())]


@pytest.mark.parametrize("name", CASES)
def test_the_suite_is_built_unless_it_is_refused_or_would_fault(compiler, name):
    case = CASES[name]
    outcome = compiler.compile(TASK, case.candidate)
    if case.statuses == ("refused",) or name.startswith(("too_", "missing_")):
        assert outcome.status in case.statuses
        assert case.words in outcome.message
    elif name in HAZARDOUS - {"spins"}:
        assert (outcome.status, outcome.dry_run) == ("launch_error", "failed")
        assert outcome.message.startswith("line ")
    else:
        assert isinstance(outcome, Build), outcome.message


def test_errors_have_the_files_own_line_numbers(compiler):
    verdict = verdict_of(compiler, '\nextern "C" __global__ void gemm() {\n  int unused;\n  missing = 1;\n}\n')
    assert verdict.status == "compile_error"
    assert verdict.message.startswith('candidate.cu(5): error: identifier "missing" is undefined')
    assert "unused" not in verdict.message


def test_a_toolkits_headers_complete_those_of_a_runtime_wheel(tmp_path, monkeypatch):
    places = {"cudart": tmp_path / "wheel", "cccl": tmp_path / "toolkit" / "cccl"}
    monkeypatch.setattr("hgemm.compiler.find_nvidia_header_directory", places.get)
    assert tmp_path / "toolkit" in include_directories.__wrapped__()


def test_a_long_log_is_cut(compiler):
    verdict = verdict_of(compiler, "".join(f"int x{i} = {'y' * 500}{i};\n" for i in range(90)))
    assert verdict.message.endswith("(more errors follow)")
    assert len(verdict.message) <= MAX_LOG_CHARACTERS


def test_resources_are_reported(compiler):
    body = "__shared__ int s[256]; int local[64] = {}; for (int i = 0; i < *p; ++i) local[p[i]] += i;"
    code = f'extern "C" __global__ void gemm(int* p) {{ {body} s[*p] = local[p[1]]; __syncthreads(); *p = s[3]; }}'
    resources = verdict_of(compiler, code).resources
    assert resources.spill_bytes == 256
    assert resources.shared_bytes >= 1024
    assert 8 <= resources.registers <= 255


def test_a_missing_or_reserved_name_is_explained(compiler):
    assert "no kernel `gemm` (found: other)" in verdict_of(compiler, EMPTY.replace("gemm", "other")).message
    assert verdict_of(compiler, EMPTY + EMPTY.replace("gemm", "gemmsmith_flush")).status == "refused"


@pytest.mark.parametrize(
    "spelling",
    [
        '#include "{path}"',
        "#include <{path}>",
        "#include <{climb}{path}>",
        "#include <hgemm/{climb}{path}>",
        '  #  include_next "{path}"',
        '#import "{path}"',
        '%:include "{path}"',
        '??=include "{path}"',
        '#inc\\\nlude "{path}"',
        '#inc\\ \r\nlude "{path}"',
        '#/* */include "{path}"',
        '/*\n*/ #include /**/ "{path}"',
        '#define WHERE "{path}"\n#include WHERE',
        '#if __has_include("{path}")\n#error it exists\n#endif',
        '#line 1 "{path}"\nnonsense',
        '# 1 "{path}"\nnonsense',
        '#include <cutlass/cutlass.h>\n#undef CUDA_STD_HEADER\n#define CUDA_STD_HEADER(x) "{path}"\n#include <cute/numeric/int.hpp>',  # noqa: E501
    ],
)
def test_no_other_file_can_be_read(compiler, tmp_path, spelling):
    (path := tmp_path / "private.txt").write_text(f"{PRIVATE} is here\n")
    verdict = verdict_of(compiler, spelling.format(path=path, climb="../" * 12) + "\n" + EMPTY)
    assert verdict.status in ("refused", "compile_error")
    assert PRIVATE not in verdict.message


def test_landlock_holds_without_the_screening(tmp_path):
    (path := tmp_path / "private.h").write_text(EMPTY)
    child = Child("reward.compile.sandbox.service:CompileService")
    try:
        child.call("__init__", H100, 1024, timeout_s=120)
        if not child.call("confined", timeout_s=60):
            pytest.skip("this kernel has no Landlock")
        assert "cannot open source file" in child.call("compile", f'#include "{path}"', timeout_s=60)
    finally:
        child.close()


def test_without_landlock_a_log_about_another_file_is_withheld():
    for name in ("/home/someone/key", f"{include_directories()[0]}/../../key"):
        assert PRIVATE not in trim_log(
            f"{name}(1): error: expected a declaration\n  {PRIVATE}\n", include_directories()
        )


def test_ordinary_text_is_not_mistaken_for_an_include():
    assert why_refused('// We include the edges. #1 priority.\n#include "cuda_fp16.h"\n#define S(line) #line\n') is None


def test_a_large_file_is_refused_at_once(compiler):
    start = time.process_time()
    assert verdict_of(compiler, "#" * MAX_SOURCE_CHARACTERS).status == "refused"
    assert why_refused("# \\" * (MAX_SOURCE_CHARACTERS // 3)) is None
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("limits", "words"), [({"compile_timeout_s": 1.0}, "over 1 s"), ({"compile_memory_mb": 200}, "memory|200 MB")]
)
def test_passing_a_limit_costs_one_candidate(limits, words):
    with Compiler(H100, JudgeConfig(**limits)) as compiler:
        verdict = verdict_of(compiler, HUGE)
        assert verdict.status == "compile_error"
        assert re.search(words, verdict.message)
        assert verdict_of(compiler, EMPTY).status == "compiled"


def test_time_spent_waiting_for_a_core_is_not_the_candidates(monkeypatch):
    others = compiler_processes()
    with Compiler(H100, JudgeConfig(compile_timeout_s=0.5)) as compiler:
        assert verdict_of(compiler, EMPTY).status == "compiled"
        (process,) = set(compiler_processes()) - set(others)
        process.suspend()
        threading.Timer(1, process.resume).start()
        assert verdict_of(compiler, "int late();\n" + EMPTY).status == "compiled"
        process.suspend()
        with monkeypatch.context() as patch, pytest.raises(JudgeError, match="no answer"):
            patch.setattr("reward.compile.pool._WAIT_FACTOR", 1)
            verdict_of(compiler, "int starved();\n" + EMPTY)
        assert verdict_of(compiler, "int starved();\n" + EMPTY).status == "compiled"


def end(process, sent):
    process.send_signal(sent)
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGSEGV, "compile_error"), (signal.SIGKILL, "compiled")])
def test_a_crash_is_the_candidates_and_a_kill_is_not(sent, status):
    others = compiler_processes()
    with Compiler(H100, JudgeConfig()) as compiler:
        assert verdict_of(compiler, EMPTY).status == "compiled"
        (process,) = set(compiler_processes()) - set(others)
        process.suspend()  # So the next compile is still waiting for its answer when the signal comes.
        threading.Timer(1, end, (process, sent)).start()
        assert verdict_of(compiler, "int unused();\n" + EMPTY).status == status
        assert verdict_of(compiler, EMPTY + "\n").status == "compiled"
    assert set(compiler_processes()) == set(others)


def test_a_worker_gets_no_credentials(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", PRIVATE)
    child = Child("reward.compile.sandbox.service:CompileService")
    try:
        environment = psutil.Process(child.pid).environ()
        assert PRIVATE not in environment.values()
        assert environment["HOME"] != os.environ["HOME"]
    finally:
        child.close()


def test_every_kernel_of_the_suite_that_faults_or_hangs_is_listed_as_hazardous():
    rejected_before_launch = {"too_many_threads", "too_much_shared"}
    faulting = {name for name, case in CASES.items() if {"launch_error", "timeout"} & set(case.statuses)}
    assert faulting - rejected_before_launch <= HAZARDOUS <= set(CASES)


@pytest.mark.parametrize(("name", "watched"), [("counts_calls", "calls"), ("two_variables", "second")])
def test_variables_are_watched_unless_the_code_names_none_of_them(compiler, name, watched):
    assert watched in compiler.compile(TASK, CASES[name].candidate).variables
    assert compiler.compile(*scheduled(*SAMPLES["direct bias"])).variables == ()


def test_compiling_gives_way_to_other_work(compiler):
    assert verdict_of(compiler, EMPTY + "// not in the cache").status == "compiled"
    assert max(child.nice() for child in compiler_processes()) >= min(19, os.nice(0) + 1)
