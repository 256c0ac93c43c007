import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")
sys.path.insert(0, str(SCRIPTS))


@pytest.fixture
def scripts(box):
    """The folder of scripts. Workers get one thread, since their number can change the last bits."""
    box.env |= {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", "NVIDIA_TF32_OVERRIDE": "0"}
    return SCRIPTS
