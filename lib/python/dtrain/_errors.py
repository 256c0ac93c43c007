class StateError(RuntimeError):
    """State cannot be kept or restored. The message says why, and what to do."""

    __module__ = "dtrain"
