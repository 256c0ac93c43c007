"""Attaches dtrain's probe to a Python worker. Any Python can read this file, however old."""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
try:
    if sys.version_info >= (3, 7):  # noqa: UP036
        import _dtrain_probe

        _dtrain_probe.enter(_folder)
except ImportError:
    pass
