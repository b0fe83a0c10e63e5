"""The `gemmsmith` command. Only the chosen command's module is imported, so help and steering stay quick."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from cluster.bytecode import keep_bytecode
from cluster.console import Filtered, filtered_output
from cluster.errors import RunError, UsageError
from cluster.quiet import hide_secrets_of, silence_telemetry
from hgemm.card import NoGpuError
from reward.archive import ArchiveError
from reward.quarantine import HaltError
from reward.records import JudgeError, last_line

COMMANDS = {
    "train": "run or resume a training run",
    "plan": "show the GPUs, memory, disk and context that a config needs",
    "submit": "train as a job on a Ray cluster",
    "sweep": "train a grid of settings over several seeds, and compare them",
    "runs": "list the runs here, or on a cluster",
    "logs": "print or follow a run's log",
    "status": "show a run's progress, pools and bottleneck",
    "scale": "resize a run's pools while it goes on",
    "stop": "stop a run at a checkpoint",
    "fetch": "bring a remote run's kernels and policy here",
    "pack": "put a run into one small file, to resume it elsewhere",
    "eval": "give pass@k and best-of-k for a run's policies, on any shapes",
    "merge": "write a run's policy, adapter and base together, as one Hugging Face folder",
    "ui": "browse a run in MLflow",
    "doctor": "check this machine, or every node of a cluster",
    "corpus": "build the text for pre-training, and for the references in prompts",
    "judge": "give the verdict on a kernel file or a saved answer",
    "tasks": "list the operators of general-kernel RL, or show one task",
    "score": "report fast_p for a folder of KernelBench problems and answers",
    "tune": "find kernels for your shapes, without training",
    "compare": "set tuning strategies side by side, at equal budgets",
    "export": "package tuned kernels as a wheel, .cu files or flashinfer-bench solutions",
    "bench": "time hgemm beside the baselines",
    "record": "record timings on a GPU, for replay without one",
    "fit": "teach a table to choose kernels for shapes that were never tuned",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    for text in (*arguments, os.environ.get("MLFLOW_TRACKING_URI", "")):
        hide_secrets_of(text)
    sys.excepthook = lambda *error: traceback.print_exception(*error, file=Filtered(sys.stderr))
    with filtered_output(sys.stdout, sys.stderr):
        return _run(arguments)


def _run(arguments: list[str]) -> int:
    if arguments[:1] == ["--version"]:
        from importlib import metadata  # It takes longer to import than all the rest of this module.

        print("gemmsmith", next((each.version for each in metadata.distributions(name="gemmsmith")), "(not installed)"))
        sys.exit(0)
    silence_telemetry()
    keep_bytecode()
    name = _overview().parse_args(arguments[:1] or ["--help"]).command
    parser = argparse.ArgumentParser(prog=f"gemmsmith {name}", description=COMMANDS[name])
    try:
        command = importlib.import_module(f"cluster.cli.commands.{name}")
        command.add_arguments(parser)
        return int(command.run(parser.parse_intermixed_args(arguments[1:])))
    except (UsageError, NoGpuError, ArchiveError, RunError, HaltError) as error:
        print(f"gemmsmith {name}: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError | HaltError) else 2
    except JudgeError as error:
        print(f"gemmsmith {name}: the judge failed: {last_line(error)}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:  # The light install has only what submitting and steering need.
        print(f"gemmsmith {name}: {error}: run `pip install .` in the checkout for all commands", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `gemmsmith status RUN | head -1`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:  # A full disk, or a file that may not be written.
        print(f"gemmsmith {name}: {error}", file=sys.stderr)
        return 1


def _overview() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<8}  {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="gemmsmith",
        usage="gemmsmith COMMAND [ARGUMENT ...]",
        description=f"Teaches a language model to write fast HGEMM CUDA kernels.\n\ncommands:\n{listing}",
        epilog="`gemmsmith COMMAND --help` describes one command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser
