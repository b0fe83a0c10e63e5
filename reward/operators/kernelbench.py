"""Reads a user's KernelBench problem files as tasks. A child process runs them, so this one needs no PyTorch."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hgemm.files import read_text
from reward.child import Child
from reward.records import JudgeError, last_line
from reward.tasks import OperatorTask

_TIMEOUT_S = 300


@dataclass(frozen=True)
class Problems:
    tasks: tuple[OperatorTask, ...] = ()
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Why each of the other files made no task."""

    @property
    def files(self) -> int:
        return len(self.tasks) + len(self.unreadable)


def read_folder(folder: str | Path | None) -> Problems:
    """Each problem is named by its path in the folder, less `.py`. Raises `ValueError` if there is none."""
    if folder is None:
        return Problems()
    root = Path(folder).expanduser()
    files = [file for file in sorted(root.rglob("[!._]*.py")) if "get_inputs" in read_text(file)]
    if not files:
        raise ValueError(f"{root} holds no KernelBench problem: give a folder of .py files with Model and get_inputs")
    return _read([(file.relative_to(root).with_suffix("").as_posix(), read_text(file)) for file in files])


def read_problem(file: Path) -> OperatorTask:
    """Raises `ValueError` if the file makes no task."""
    problems = _read([(file.stem, read_text(file))])
    if not problems.tasks:
        raise ValueError(f"{file} cannot be a task: {problems.unreadable[file.stem]}")
    return problems.tasks[0]


def _read(sources: Sequence[tuple[str, str]]) -> Problems:
    outcomes: dict[str, OperatorTask | str] = {}
    while len(outcomes) < len(sources):  # A file that ends the child costs only itself.
        with contextlib.closing(Child("reward.operators.survey:Surveyor", {"CUDA_VISIBLE_DEVICES": ""})) as child:
            try:
                child.call("__init__", timeout_s=_TIMEOUT_S)
            except JudgeError as error:
                raise ValueError(f"PyTorch cannot start to read the problems: {last_line(error)}") from None
            for name, source in sources[len(outcomes) :]:
                try:
                    outcomes[name] = child.call("survey", name, source, timeout_s=_TIMEOUT_S)
                except JudgeError as error:
                    outcomes[name] = last_line(error)
                    break
    tasks = tuple(outcome for outcome in outcomes.values() if isinstance(outcome, OperatorTask))
    return Problems(tasks, {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)})
