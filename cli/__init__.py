"""The `diffplan` command. Commands import torch and the simulators only when they run, so that `--help` is fast."""
