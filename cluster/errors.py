"""The two ways in which a command ends badly without a traceback."""


class UsageError(Exception):
    """Bad input, in one line that names the cause and the fix. The exit status is 2."""


class RunError(Exception):
    """Sound input, but the work could not be done. The exit status is 1."""
