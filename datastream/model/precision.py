"""Computing in true float32 for a while, whatever the weights' dtype. Rounding would hide a fault from a trial."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from datastream.model.traits import embedding_table

HALF_DTYPES = (torch.float16, torch.bfloat16)
_NO_COMPUTATION = ("__get__", "__set__", "__len__", "size", "dim", "element_size", "is_floating_point")
_TRANSPOSES = (Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]


@contextmanager
def without_tf32() -> Iterator[None]:
    """Stop float32 products from rounding their inputs, as `torch.set_float32_matmul_precision` lets them."""
    backends: Any = torch.backends
    with ExitStack() as restore:
        for setting in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv):
            if setting.fp32_precision not in ("ieee", "none"):
                restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


class AsFloat32(TorchFunctionMode):
    """Lets a model run as if it had been cast to float32. Each weight is copied only while one operation uses it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._device = embedding_table(model).device

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function == Tensor.dtype.__get__ and self._is_half_weight(arguments[0]):  # type: ignore[attr-defined]
            return torch.float32
        if getattr(function, "__name__", "") in _NO_COMPUTATION and function not in _TRANSPOSES:
            return function(*arguments, **options)
        if function is functional.embedding and self._is_half_weight(arguments[1]):
            return function(*arguments, **options).float()  # the same, without a copy of the table
        return function(*self._cast(arguments), **{name: self._cast(value) for name, value in options.items()})

    def _is_half_weight(self, value: Any) -> bool:
        # A weight on another device is on its way to the model's, and is not being computed with.
        return id(value) in self._weights and value.dtype in HALF_DTYPES and value.device == self._device

    def _cast(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._cast(item) for item in value)
        return value.float() if self._is_half_weight(value) else value
