"""Builds our layers where a library asks for torch's."""

import functools
import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, cast

from torch import nn

from ._core.arguments import warn
from .converting import check_option_names, convert

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class _Scope:
    options: dict[str, Any]
    #: An asyncio task that starts inside the scope inherits it, and may outlive it. This flag
    #: tells such a task that the scope has ended.
    is_open: bool = True
    #: The names of the recurrent classes that were built inside it, and stay torch's.
    left: set[str] = field(default_factory=set)


#: The scopes that this thread or task has entered, the innermost last.
_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("scopes", default=())


def _after_construction(module: nn.Module) -> None:
    scope = next((scope for scope in reversed(_scopes.get()) if scope.is_open), None)
    if scope is None:
        return
    if not isinstance(module, (nn.LSTM, nn.GRU)):
        # A library's own recurrent class may be called LSTM too.
        kind = type(module)
        is_torchs = kind.__module__.startswith("torch.nn.")
        scope.left.add(kind.__name__ if is_torchs else f"{kind.__module__}.{kind.__name__}")
        return
    overrides_reset = type(module).reset_parameters is not nn.RNNBase.reset_parameters
    convert(module, keep_class=True, discard=True, **scope.options)
    # Torch's constructor has called it already, but on the weights that were just replaced.
    if overrides_reset:
        module.reset_parameters()


class _Constructors:
    """Wraps torch's constructors while any thread is inside a scope, and then puts them back.

    It wraps those of RNNBase and RNNCellBase, which torch's layers and cells all call last.
    """

    _lock = threading.Lock()
    _users = 0
    _originals: ClassVar[dict[type, Any]] = {}

    @classmethod
    def wrap(cls) -> None:
        with cls._lock:
            cls._users += 1
            if cls._users == 1:
                for kind in (nn.RNNBase, nn.RNNCellBase):
                    cls._originals[kind] = kind.__init__
                    kind.__init__ = cls._wrapped(kind.__init__)  # type: ignore[method-assign]

    @classmethod
    def restore(cls) -> None:
        with cls._lock:
            cls._users -= 1
            while cls._users == 0 and cls._originals:
                kind, original = cls._originals.popitem()
                kind.__init__ = original  # type: ignore[misc]

    @staticmethod
    def _wrapped(original: Callable[..., None]) -> Any:
        @functools.wraps(original)
        def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            _after_construction(self)

        return construct


class patched:
    """A scope in which every new `nn.LSTM` is a `QuasiLSTM`, and every new `nn.GRU` a `QuasiGRU`.

    Each layer is ours from the moment that torch's constructor returns, as after
    ``convert(layer, keep_class=True)``. So a library's own initialisation, optimizer and loader all
    meet our layer. It stays ours afterwards. Unpickling or copying a real LSTM gives a real LSTM.

    The scope acts on the thread or task that entered it, and nests. It is also a decorator. At its
    end it warns of any cell or `nn.RNN` that was built inside it, since those stay torch's.

    Args:
        options: `window`, `zoneout` and `carry_history`, for every layer.

    Example:
        >>> with patched(window=2):
        ...     model = nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 16))
        >>> isinstance(model[1], QuasiLSTM) and isinstance(model[1], nn.LSTM)
        True
    """

    def __init__(self, **options: Any) -> None:
        check_option_names("patched", options)
        self._options = options

    def __enter__(self) -> None:
        _Constructors.wrap()
        _scopes.set((*_scopes.get(), _Scope(self._options)))

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        *outer, scope = _scopes.get()
        scope.is_open = False
        _scopes.set(tuple(outer))
        _Constructors.restore()
        if scope.left and error_type is None:
            warn(
                f"patched left every {' and '.join(sorted(scope.left))} as it is. Only nn.LSTM and "
                "nn.GRU have replacements."
            )

    def __call__(self, function: Function) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "patched cannot decorate a generator, whose body runs after the call has returned. "
                "Use `with patched():` inside it."
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def await_call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = await_call if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))
