"""The dry run, as it runs inside a child process."""

from hgemm.card import Card
from hgemm.compiler import Program
from hgemm.plan import Plan
from reward.compile.dry_run import buffer_bytes, dry_run
from reward.compile.sandbox.limits import give_way, limit_memory
from reward.records import Verdict
from reward.tasks import Task


class DryRunService:
    def __init__(self, card: Card, memory_mb: int) -> None:
        self._card = card
        limit_memory(memory_mb)
        give_way()

    def check(self, task: Task, program: Program, plan: Plan, source: str) -> Verdict:
        """`compiled` unless it fails. Only one that passes has no message."""
        result = dry_run(program.ptx, plan, buffer_bytes(task), self._card, source)
        message = result.message
        for name, symbol in program.symbols.items():
            message = message.replace(symbol, name)
        return Verdict(result.status or "compiled", message, dry_run=result.outcome)
