import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton is the extension that reports leaks")
def test_command_reports_no_leaks_after_decomposing_operator():
    """Torch's decomposition of softplus imports `torch._dynamo`, and with it triton."""
    Path("objective.py").write_text(
        "import torch\ndef penalize(plan):\n    return -torch.nn.functional.softplus(plan.actions).sum((1, 2))\n"
    )
    code = "import sys; from diffplan.cli.main import run; assert run() == 0; assert 'triton' in sys.modules"
    arguments = ["export", "hopper-medium", "--objective", "objective.py:penalize", "--steps", "1", "--out", "a.onnx"]
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
