"""Quantization-aware training of an ONNX graph, on PyTorch. `trtamp.finetune` is the form with its own loop."""

import importlib.util

from trtamp.errors import MachineError

if importlib.util.find_spec("torch") is None:
    raise MachineError("Training needs PyTorch, which is not installed. Run: pip install 'trtamp[qat]'")

from trtamp.qat.config import Config
from trtamp.qat.from_onnx import prepare
from trtamp.qat.network import Network, State
from trtamp.qat.scheduler import Scheduler
from trtamp.qat.to_plan import export, trained_plan

__all__ = ["Config", "Network", "Scheduler", "State", "export", "prepare", "trained_plan"]
