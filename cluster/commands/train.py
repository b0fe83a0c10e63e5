"""`gemmsmith train`."""

import argparse
import json
import sys

from cluster.arguments import add_config, add_json, config_of
from cluster.console import Console
from cluster.preflight import read_config
from cluster.run_dir import read_json
from cluster.steering import read_status
from cluster.training import Training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    config = read_config(*config_of(args))
    training = Training(config, Console(sys.stderr if args.json else sys.stdout))
    state = training.execute()
    if args.json:
        print(
            json.dumps({**read_status(training.run), "evaluation": read_json(training.run.evaluation_file)}, indent=2)
        )
    return 130 if state == "stopped" and training.stop.by_signal else 0
