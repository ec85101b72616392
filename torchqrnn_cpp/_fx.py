"""`torch.fx` records a call of one of our modules whole, as it does for torch's own."""

from typing import Any, cast

from torch import nn
from torch.fx import Proxy

from ._plain import is_plain
from ._warning import warn

#: A Proxy, which stands for an output and a state.
Pair = tuple[Any, Any]


def own_method(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Without what a subclass does in its own method of that name."""
    return getattr(_own_class(module), name)(module, *args, **kwargs)


def _own_class(module: nn.Module) -> type[nn.Module]:
    return next(
        kind for kind in type(module).__mro__ if kind.__module__.startswith("torchqrnn_cpp.")
    )


def record_forward(module: nn.Module, input: Proxy, *args: Any, **kwargs: Any) -> Pair:
    given = {name: value for name, value in kwargs.items() if value is not None}
    if is_plain(module, _own_class(module)):
        return _record(input, "call_module", _path(input.tracer, module), (input, *args), given)
    # What hooks or a subclass do is already in the graph, and must not be done twice.
    return _record(input, "call_function", own_method, ("forward", module, input, *args), given)


def record_method(module: nn.Module, name: str, input: Proxy, *args: Any, **kwargs: Any) -> Pair:
    _path(input.tracer, module)
    return _record(input, "call_function", own_method, (name, module, input, *args), kwargs)


def _record(input: Proxy, *node: Any) -> Pair:
    return cast(Pair, input.tracer.create_proxy(*node))


def _path(tracer: Any, module: nn.Module) -> str:
    path: str = tracer.path_of_module(module)
    if not path:
        raise RuntimeError(
            f"torch.fx traces a model that holds a {type(module).__name__}, not one alone"
        )
    if type(tracer).__name__ == "QuantizationTracer":
        warn(
            f"Quantization in FX mode leaves the {type(module).__name__} '{path}' in float. "
            "torch.ao.quantization.quantize_dynamic takes it."
        )
    return path
