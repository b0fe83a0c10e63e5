"""What examining a product and examining an operator have in common."""

import math

# A speedup past either of the first two is measured again, and believed if the two agree within the third.
SURPRISING_SPEEDUP = 3.0
SURPRISING_GAIN = 2.0
AGREEMENT = 1.1
SHORT_US = 20.0
KEEPS_STATE = "it keeps state between calls in a __device__ variable: use the workspace"


class WrongResultError(Exception):
    """A call failed a check. The message says how."""


def is_surprising(speedup: float, best_so_far: float) -> bool:
    return speedup > min(SURPRISING_SPEEDUP, SURPRISING_GAIN * best_so_far or math.inf)
