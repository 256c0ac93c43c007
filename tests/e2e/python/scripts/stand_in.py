"""Makes the tests' stand-in for a GPU known to Python's side of torch. Autograd must not have run before."""

import os
import types

import torch
from dtrain._engine import bridge

bridge.load(os.environ["STAND_IN_ENGINE"])
module = types.ModuleType("standin")
module.is_available = lambda: True
module._is_in_bad_fork = lambda: False
module.manual_seed_all = lambda _seed: None  # The engine seeds it.
module.current_device = lambda: int(os.environ["LOCAL_RANK"])
module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch._register_device_module("standin", module)
