"""`gemmsmith train h100 KEY=VALUE...`, with stand-ins that compile and time slowly enough to be caught at it."""

import sys

from actors.cast import Cast
from actors.stand_ins import StandInCompiler, StandInMeter, tuned
from cluster.console import Console
from cluster.preflight import read_config
from cluster.training import Training

if __name__ == "__main__":
    cast = Cast(compile=tuned(StandInCompiler, latency_s=0.02), meter=tuned(StandInMeter, latency_s=0.02))
    Training(read_config("h100", sys.argv[1:]), Console(sys.stdout), cast=cast).execute()
