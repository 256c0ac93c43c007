"""Trains a script's own objects in the engine."""

from __future__ import annotations

import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ._errors import JobError
from ._log import TRIAL_FOLDER

_trial_calls = itertools.count()


class FitResult(NamedTuple):
    output: Path  # The job's folder, with model.safetensors in it.
    steps: int
    metrics: dict[str, float]  # Of the last evaluation; empty without data.eval.
    model: Any  # With the trained weights, if it is a torch.nn.Module.


def fit(**job: Any) -> FitResult:
    """Takes a job file's keys, with objects wherever that has a component. Call it on every rank.

    The model is trained in place. Raises JobError, or what the script's own code has raised. If the job is
    asked to stop, it saves and raises SystemExit.
    """
    from ._engine import bridge, given, host

    bridge.load(bridge.find_engine())
    if TRIAL_FOLDER:
        job["output"] = f"{TRIAL_FOLDER}/fit-{next(_trial_calls)}"
    caller = sys._getframe(1)
    sections: dict[str, Any] = {}
    # The job's mistakes are told by file and line, which are then those of this call.
    text = "\n" * (caller.f_lineno - 1) + json.dumps(given.describe_job(job, sections), default=str)
    with host.Host(sections) as session, host.launcher_variables():
        file = os.path.basename(caller.f_code.co_filename)
        result = json.loads(bridge.operators.fit(file, text, session.call, host.may_regroup()))
    if "failure" in result:
        raise _error_of(json.loads(result["failure"]), session.raised)
    if result["status"]:
        raise SystemExit(result["status"])
    metrics = {name: float("nan") if value is None else value for name, value in result["metrics"].items()}
    return FitResult(Path(result["output"]), result["steps"], metrics, session.model)


def _error_of(report: dict[str, Any], raised: dict[str, BaseException]) -> BaseException:
    error = raised.get(report["message"]) or JobError(report["message"])
    vars(error)["dtrain_report"] = {key: report[key] for key in report.keys() - {"type", "traceback"}}
    return error
