"""The compiler, as it runs inside a child process."""

from hgemm.card import Card
from hgemm.compiler import CompileError, Program, include_directories, run_nvrtc
from reward.compile.sandbox.landlock import allow_reading_only
from reward.compile.sandbox.limits import give_way, limit_memory
from reward.compile.sandbox.screening import trim_log


class CompileService:
    def __init__(self, card: Card, memory_mb: int) -> None:
        self._arch = card.arch
        # NVRTC opens its own libraries on first use, which must come before the doors close.
        run_nvrtc('extern "C" __global__ void warm_up() {}', card.arch)
        limit_memory(memory_mb)
        give_way()
        self._confined = allow_reading_only(include_directories())

    def confined(self) -> bool:
        return self._confined

    def compile(self, code: str) -> Program | str:
        """The program, or the trimmed errors."""
        try:
            return run_nvrtc(code, self._arch)
        except CompileError as error:
            return trim_log(str(error), include_directories())
