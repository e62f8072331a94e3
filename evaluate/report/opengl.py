"""Select a working OpenGL backend for MuJoCo. Only `render` needs one."""

import os
import subprocess
import sys

from ...utils.errors import DiffplanError

DEFAULT_BACKENDS = {"linux": ["egl", "osmesa", "glfw"], "darwin": ["cgl", "glfw"]}
# Runs in a subprocess, because MuJoCo fixes its backend at import and a broken one can abort the interpreter.
PROBE_SCRIPT = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"


def select_opengl_backend() -> None:
    """Set MUJOCO_GL to a working backend, or check the one that it names. Call this before MuJoCo is imported."""
    requested = os.environ.get("MUJOCO_GL")
    backends = [requested] if requested else DEFAULT_BACKENDS.get(sys.platform, ["glfw"])
    for backend in backends:
        probe = subprocess.run(
            [sys.executable, "-c", PROBE_SCRIPT], env=os.environ | {"MUJOCO_GL": backend}, capture_output=True
        )
        if probe.returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return
    raise DiffplanError(
        f"rendering needs OpenGL, but no backend works (tried {', '.join(backends)}); "
        "on Debian or Ubuntu, install libosmesa6, or libegl1 with a GPU driver"
    )
