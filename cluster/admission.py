"""What a kernel must pass to enter a table: every check, a fresh measurement, and memcheck."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cluster import kernel_options as options
from cluster.errors import UsageError
from cluster.run_dir import RunDirectory
from hgemm.gemm import Gemm
from hgemm.schedules import Schedule, parse_schedule
from hgemm.table import Entry, FoundBy, Table
from reward import archive
from reward.compiling import Build
from reward.judge import LiveJudge, usable_cores
from reward.nsight import NsightUnavailableError, sanitize
from reward.records import Candidate, JudgeError, Verdict
from reward.tasks import HgemmTask

_SANITIZERS = 8


@dataclass(frozen=True)
class Nominee:
    kernel: Schedule | str
    found_by: FoundBy

    def candidate(self, gemm: Gemm) -> Candidate:
        if isinstance(self.kernel, str):
            return Candidate(self.kernel)
        return Candidate.of(self.kernel, gemm)


def best_of_run(name: str | Path) -> dict[Gemm, Nominee]:
    """The fastest kernel for each task in a run's archive. Only those from a training step are the policy's."""
    run = RunDirectory.find(str(name))
    if not run.archive_file.exists():
        raise UsageError(f"{run.path} has no archive yet: let it train for a step")
    with options.as_usage_errors(), archive.Archive(run.archive_file) as opened:
        entries = [(task, entry) for task in opened.tasks() if (entry := opened.best(task))]
    nominees = {}
    for task, entry in entries:
        line, source, trained = entry.candidate.schedule, entry.candidate.source, entry.step is not None
        origin: FoundBy = (
            ("policy_schedule" if trained else "search") if line else "policy_source" if trained else "file"
        )
        nominees[task.gemm] = Nominee(parse_schedule(line) if line else source, origin)
    return nominees


class Admission:
    def __init__(self, judge: LiveJudge) -> None:
        self.table = Table(judge.card)
        self.verdicts: list[archive.Entry] = []
        self.rejected: dict[Gemm, str] = {}
        self._judge = judge
        self._builds: dict[Gemm, Build] = {}

    def measure(self, nominees: Mapping[Gemm, Nominee]) -> None:
        """Enters each nominee that is correct, unless the shape has a better one."""
        candidates = {gemm: nominee.candidate(gemm) for gemm, nominee in nominees.items()}
        builds = {gemm: self._judge.compiler.submit(HgemmTask(gemm), each) for gemm, each in candidates.items()}
        for gemm in options.progress(nominees, "checking and timing"):
            try:
                build = builds[gemm].result()
                verdict = (
                    build if isinstance(build, Verdict) else self._judge.meter.measure(HgemmTask(gemm), build, 0.0)
                )
            except JudgeError as error:
                self.rejected[gemm] = options.last_line(error)
                continue
            self.verdicts.append(archive.Entry(HgemmTask(gemm), candidates[gemm], verdict))
            if isinstance(build, Build) and verdict.device_us and verdict.baseline_us:
                entry = Entry(nominees[gemm].kernel, nominees[gemm].found_by, verdict.device_us, verdict.baseline_us)
                self.table.offer(gemm, entry)
                if self.table.entries[gemm] is entry:
                    self._builds[gemm] = build
            else:
                self.rejected[gemm] = verdict.message

    def memcheck(self) -> str:
        """Runs each distinct cubin on the smallest shape that uses it, drops those that fail, and says what it did."""
        by_size = sorted(self._builds.items(), key=lambda item: -item[0].volume)
        jobs = list({build.cubin: (gemm, build) for gemm, build in by_size}.values())
        workers = min(_SANITIZERS, usable_cores())
        shares = [jobs[start::workers] for start in range(workers)]
        try:
            with ThreadPoolExecutor(workers) as pool:
                reports = {
                    build.cubin: report
                    for share, found in zip(shares, pool.map(sanitize, shares), strict=True)
                    for (_, build), report in zip(share, found, strict=True)
                }
        except NsightUnavailableError as error:
            return f"Memcheck did not run: {error}."
        for gemm, build in self._builds.items():
            if report := reports[build.cubin]:
                self.rejected[gemm] = f"memcheck: {report}"
                del self.table.entries[gemm]
        return f"{sum(not report for report in reports.values())} of {len(jobs)} distinct kernels passed memcheck."
