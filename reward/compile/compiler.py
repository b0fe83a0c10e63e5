"""The half of judging that needs no GPU: refuse, plan, compile and dry-run, in a pool of bounded child processes."""

import itertools
import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from configs.reward import JudgeConfig
from hgemm.card import Card
from hgemm.compiler import Program, read_cache, write_cache
from hgemm.linking import link
from hgemm.plan import ImpossibleLaunchError, Plan, PlanError, device_code, make_plan
from reward.compile.cubin import Cubin, read_cubin
from reward.compile.pool import ChildPool, OverLimitError
from reward.compile.sandbox.screening import RESERVED_PREFIX, why_refused
from reward.records import Candidate, DryRunOutcome, Resources, Verdict
from reward.tasks import Task

log = logging.getLogger(__name__)

MAX_CUBIN_BYTES = 8 << 20
MAX_GLOBAL_BYTES = 64 << 10  # Room for constants, of which CuTe has 8 KiB. The GPU worker checks that none changes.

_REMEMBERED_COMPILES = 16384  # All of the families' kernels, at about 25 KB each.
_COMPILING = "reward.compile.sandbox.service:CompileService"
_DRY_RUNNING = "reward.compile.sandbox.dry_run_service:DryRunService"

_Compiled = tuple[Program, Cubin] | Verdict


@dataclass(frozen=True)
class Build:
    """A candidate that is ready to run on one task."""

    cubin: bytes
    plan: Plan
    resources: Resources
    variables: tuple[str, ...] = ()
    """Those in global memory that its code could reach."""
    source: str = ""
    dry_run: DryRunOutcome | None = None
    doubt: str = ""
    """Why the dry run is undecided, if it is."""

    @property
    def verdict(self) -> Verdict:
        notes = {"passed": "; it passed the dry run", "undecided": f"; the dry run is undecided: {self.doubt}"}
        message = f"compiled, not run; {self.resources}{notes.get(self.dry_run or '', '')}"
        return Verdict("compiled", message, resources=self.resources, dry_run=self.dry_run)


class Compiler:
    """Thread-safe. The same device code is compiled once, however many tasks and threads ask for it."""

    def __init__(self, card: Card, config: JudgeConfig, workers: int = 1) -> None:
        self.card = card
        self._config = config
        self._pool = ChildPool(workers, card, config.compile_memory_mb)
        self._ranks = itertools.count()
        self._lock = threading.Lock()
        self._compiles: OrderedDict[str, Future[_Compiled]] = OrderedDict()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def compile(self, task: Task, candidate: Candidate, *, dry_run: bool = True) -> Build | Verdict:
        """A build, or the verdict that there is none."""
        return self.submit(task, candidate, dry_run=dry_run).result()

    def submit(self, task: Task, candidate: Candidate, *, dry_run: bool = True) -> Future[Build | Verdict]:
        """Leave out the dry run only for the families' own files, and for what has had it on this task already."""
        result: Future[Build | Verdict] = Future()
        result.set_running_or_notify_cancel()
        planned = self._plan(task, candidate.source)
        if isinstance(planned, Verdict):
            result.set_result(planned)
            return result
        (plan, code), rank = planned, next(self._ranks)

        def settle(checked: Future[Build | Verdict]) -> None:
            try:
                result.set_result(checked.result())
            except Exception as error:
                result.set_exception(error)

        def finish(compiled: Future[_Compiled]) -> None:
            try:
                if isinstance(outcome := compiled.result(), Verdict):
                    result.set_result(outcome)
                elif isinstance(build := _link(*outcome, plan, candidate.source), Build) and dry_run:
                    self._pool.submit(rank, partial(self._dry_run, task, outcome[0], build)).add_done_callback(settle)
                else:
                    result.set_result(build)
            except Exception as error:
                result.set_exception(error)

        self._shared_compile(code, rank).add_done_callback(finish)
        return result

    def _dry_run(self, task: Task, program: Program, build: Build) -> Build | Verdict:
        arguments = task, program, build.plan, build.source
        try:
            found: Verdict = self._pool.call(_DRY_RUNNING, "check", *arguments, cpu_s=self._config.compile_timeout_s)
        except OverLimitError as error:
            log.warning("a dry run for %s did not finish: %s", task.name, error.__cause__)
            found = Verdict("compiled", "following it crashed, or passed a limit", dry_run="undecided")
        if found.dry_run == "failed":
            return replace(found, resources=build.resources)
        if found.dry_run == "undecided" and self._config.require_dry_run:
            message = f"only a kernel that the dry run proves safe may run, and it is undecided: {found.message}"
            return replace(found, status="refused", message=message, resources=build.resources)
        return replace(build, dry_run=found.dry_run, doubt=found.message)

    def _plan(self, task: Task, source: str) -> tuple[Plan, str] | Verdict:
        """The plan, and the device code."""
        # Screened both ways: blanking a launch line can join what lay around it.
        if reason := why_refused(source) or why_refused(code := device_code(source)):
            return Verdict("refused", reason)
        try:
            return make_plan(source, task.signature, self.card), code
        except PlanError as error:
            return Verdict("refused", str(error))
        except ImpossibleLaunchError as error:
            return Verdict("launch_error", str(error))

    def _shared_compile(self, code: str, rank: int) -> Future[_Compiled]:
        with self._lock:
            known = self._compiles.get(code)
            if known is None or (known.done() and known.exception()):  # Our own failures are not remembered.
                known = self._compiles[code] = self._pool.submit(rank, lambda: self._compile(code))
            self._compiles.move_to_end(code)
            if len(self._compiles) > _REMEMBERED_COMPILES:
                self._compiles.popitem(last=False)
            return known

    def _compile(self, code: str) -> _Compiled:
        program = read_cache(code, self.card.arch) or self._run_compiler(code)
        if isinstance(program, Verdict):
            return program
        cubin = read_cubin(program.cubin)
        return Verdict("refused", reason) if (reason := _why_forbidden(cubin)) else (program, cubin)

    def _run_compiler(self, code: str) -> Program | Verdict:
        config = self._config
        try:
            outcome: Program | str = self._pool.call(_COMPILING, "compile", code, cpu_s=config.compile_timeout_s)
        except OverLimitError as error:
            outcome = f"the compiler crashed or needed over {config.compile_memory_mb} MB: simplify the code"
            if error.timed_out:
                outcome = f"compiling took over {config.compile_timeout_s:g} s: unroll less"
        if isinstance(outcome, str):
            if "out of memory" in outcome.lower().replace("_", " "):
                self._pool.retire(_COMPILING)
            return Verdict("compile_error", outcome)
        if len(outcome.cubin) > MAX_CUBIN_BYTES:
            return Verdict("refused", f"it compiles to over {MAX_CUBIN_BYTES >> 20} MiB: unroll less")
        write_cache(code, self.card.arch, outcome)
        return outcome


def _why_forbidden(cubin: Cubin) -> str | None:
    if cubin.imports:
        names = ", ".join(sorted(name.replace("vprintf", "printf") for name in cubin.imports))[:200]
        return f"it calls {names}: a kernel may not print, allocate or launch; remove the call"
    if sum(cubin.variables.values()) > MAX_GLOBAL_BYTES:
        largest = max(cubin.variables, key=cubin.variables.__getitem__)[:80]
        return (
            f"its variables in global memory, `{largest}` above all, pass {MAX_GLOBAL_BYTES} bytes: "
            "nothing may outlive a call, so keep scratch data in the workspace and tables in __constant__ memory"
        )
    if any(name.startswith(RESERVED_PREFIX) for name in cubin.kernels):
        return f"kernel names that start with {RESERVED_PREFIX} are the judge's: choose another"
    return None


def _link(program: Program, cubin: Cubin, plan: Plan, source: str) -> Build | Verdict:
    real = {name: each for name, each in program.parameters.items() if name in cubin.kernels}
    try:
        plan = link(plan, replace(program, parameters=real))
    except ImpossibleLaunchError as error:
        return Verdict("launch_error", str(error), dry_run="failed")
    used = []
    for launch in plan.launches:
        usage = cubin.kernels[launch.kernel]
        used.append(Resources(usage.registers, usage.frame_bytes, usage.static_shared_bytes + launch.shared_bytes))
    heaviest = max(used, key=lambda resources: resources.registers)
    return Build(program.cubin, plan, heaviest, _variables_in_reach(program, cubin), source)


def _variables_in_reach(program: Program, cubin: Cubin) -> tuple[str, ...]:
    """None if each is only declared, as a family's sixty constants are. The address of any one may lead to the rest."""
    ptx = program.ptx
    unused = all(name.isidentifier() and ptx.count(name) == 1 for name in cubin.variables)
    return () if unused else tuple(cubin.variables)
