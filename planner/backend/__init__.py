"""Run a function of tensors fast: as an ONNX graph on the CPU, or in eager PyTorch on any device.

`compiler.Compiler` is the interface. This package knows no planner, and importing it or `runtime` imports no torch.
"""
