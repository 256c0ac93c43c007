class StateError(RuntimeError):
    """State cannot be kept or restored. The message says why, and what to do."""

    __module__ = "dtrain"


class JobError(RuntimeError):
    """The engine cannot train this job, or cannot go on. The message says why, and what to do."""

    __module__ = "dtrain"
