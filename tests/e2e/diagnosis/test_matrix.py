"""Each fault once. tests/bench/bench_diagnosis.py repeats them, and scores torchrun."""

import pytest
from diagnosis.faults import FAULTS, mistakes, provoke
from harness import require_engine, variant

# Each takes the same path through dtrain as a fault that stays.
VARIANTS = {f"python-{name}" for name in ("exception", "caught-briefly", "abort", "late", "smaller")}


@pytest.mark.parametrize(
    "fault", [variant(each) if str(each) in VARIANTS else each for each in FAULTS], ids=str
)
def test_the_root_cause_is_named(box, fault):
    if fault.worker == "engine":
        require_engine()
    output = provoke(box, fault)
    assert not mistakes(fault, box.report()), output
    assert output.splitlines()[-1].split()[:3] == ["More", "dtrain", "inspect"], "the summary comes last"

    # The console output alone leads to the same verdict.
    (box.folder / "console.log").write_text(output)
    cause = box.report("console.log")["attempts"][0]["root_cause"]
    assert (cause["kind"], tuple(cause["ranks"])) == (fault.kind, fault.blamed), output
