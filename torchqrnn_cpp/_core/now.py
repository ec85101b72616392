"""What is going on around the current call, in a form that compiled code can ask about too.

Dynamo cannot trace the torch functions that report these states. But it evaluates a Python module's
attribute at compile time, and installs a guard on its value. So `__getattr__` offers them as such.
"""

import torch

#: Whether a backward pass is running, as it is when activation checkpointing calls a layer again.
is_in_backward: bool
#: Whether a CUDA graph is being captured.
is_capturing: bool
#: Whether `torch.export` or `torch.jit.trace` is recording a program that will run without Python.
is_recording: bool


def __getattr__(name: str) -> bool:
    if name == "is_in_backward":
        return torch._C._current_graph_task_id() >= 0
    if name == "is_capturing":
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if name == "is_recording":
        return torch.compiler.is_exporting() or torch._C._is_tracing()
    raise AttributeError(name)
