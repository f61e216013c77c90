"""A GPU that computes nothing, and notes what it is asked to do.

Its tensors have a shape and no content. To Python they are on `cuda:0`, so all code takes its CUDA paths, and CUDA's
operators check their arguments. To autograd and autocast they are on the CPU, as a build without CUDA allows no more.
"""

import functools
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from datastream.model import runner
from datastream.model.attention import attend

aten = torch.ops.aten
DEVICE, _META = torch.device("cuda", 0), torch.device("meta")
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh")
# The size of their result depends on the values.
_READS = (aten.nonzero.default, aten.masked_select.default, aten._unique2.default, aten.bincount.default)


class Kernel(NamedTuple):
    name: str
    bytes: int
    """Read and written."""
    region: str


class GpuTensor(torch.Tensor):
    device, is_cuda, is_cpu = DEVICE, True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape):
        layout = {"strides": shape.stride(), "storage_offset": shape.storage_offset(), "dtype": shape.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape.shape, device="cpu", **layout)
        tensor.on_meta = shape
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        raise RuntimeError(f"{function} ran outside fake_gpu()")

    def __repr__(self):
        return f"GpuTensor({list(self.shape)}, {self.dtype})"


class FakeGpu(TorchDispatchMode):
    """`kernels` has each launch, and `waits` each line of code at which the host would wait for the device."""

    def __init__(self):
        super().__init__()
        self.kernels, self.waits, self.pinned = [], [], []
        self._regions, self._spans = [], []

    def clear(self):
        for notes in (self.kernels, self.waits, self.pinned, self._spans):
            notes.clear()

    def in_region(self, name, function):
        """Return the function, with its kernels and those of its backward pass counted under a name."""

        def counted(*arguments, **options):
            first = torch.autograd._get_sequence_nr()
            self._regions.append(name)
            try:
                return function(*arguments, **options)
            finally:
                self._regions.pop()
                self._spans.append((range(first, torch.autograd._get_sequence_nr()), name))

        return counted

    def _region(self):
        node = torch._C._current_autograd_node()
        if self._regions or node is None:
            return self._regions[-1] if self._regions else "other"
        return next((name for span, name in self._spans if node._sequence_nr() in span), "other")

    def wait(self, why):
        frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        frame = next(frame for frame in reversed(frames) if not frame.filename.startswith(torch.__path__[0]))
        self.waits.append(f"{why} at {Path(frame.filename).name}:{frame.lineno}")

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        inputs = _tensors((arguments, options))
        if not any(isinstance(tensor, GpuTensor) for tensor in inputs) and options.get("device") != _META:
            return function(*arguments, **options)
        if function is aten._local_scalar_dense.default:
            self.wait("a read")
            return 1  # so every trial passes
        if function in _READS or ("index" in function.__name__ and _has_mask(arguments[1:2])):
            self.wait("a read")
        if any(not isinstance(tensor, GpuTensor) and tensor.ndim and not tensor.is_meta for tensor in inputs):
            is_pinned = any(inputs[-1] is tensor for tensor in self.pinned)
            if not (is_pinned and options.get("non_blocking")):
                self.wait("a blocking upload")
        if "device" in options:
            options["device"] = _META
        on_meta, options = tree_map_only(torch.Tensor, _on_meta, (arguments, options))
        result = function(*on_meta, **options)
        if not function.is_view and not function.__name__.startswith(_NO_KERNEL):
            self._note(function, _tensors((on_meta, options)), _tensors(result))
        if on_meta and result is on_meta[0]:
            return arguments[0]
        return tree_map_only(torch.Tensor, GpuTensor, result)

    def _note(self, function, inputs, results):
        name = function.overloadpacket.__name__
        if name == "copy_" and inputs[0].untyped_storage() is inputs[1].untyped_storage():
            return  # PyTorch skips a copy onto itself
        if name in ("embedding", "index", "index_select", "gather"):  # they read only what they select
            inputs = results
        elif name in ("index_add_", "index_put_"):
            inputs, results = inputs[-1:] * 2, inputs[-1:]
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*inputs, *results))
        self.kernels.append(Kernel(name, moved, self._region()))


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _has_mask(indices):
    return any(tensor.dtype == torch.bool for tensor in _tensors(indices))


def _on_meta(tensor):
    if isinstance(tensor, GpuTensor):
        return tensor.on_meta
    return tensor.to(_META) if tensor.ndim else tensor


class _CudaCalls(TorchFunctionMode):
    """Takes the calls that name a CUDA device, or that cross to or from one, before PyTorch can refuse them."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        first, name = arguments[0] if arguments else None, getattr(function, "__name__", "")
        if function is torch.device:
            return function(*arguments, **options)
        if name in ("to", "pin_memory") and type(first) not in (torch.Tensor, GpuTensor):
            first = first.as_subclass(torch.Tensor)  # another subclass would try to make the result one of its own
            arguments = (first, *arguments[1:])
        if name == "pin_memory":
            self._gpu.pinned.append(first.clone())
            return self._gpu.pinned[-1]
        if isinstance(first, GpuTensor) and name in ("cpu", "tolist", "numpy"):
            self._gpu.wait("a read")
            return function(torch.ones(first.shape, dtype=first.dtype))
        if function in (torch.Tensor.backward, torch.autograd.grad):
            return self._differentiate(function, *arguments, **options)
        is_there = isinstance(first, GpuTensor) and name == "to"
        target = torch.device("cpu") if is_there else _META
        arguments, options = tree_map(lambda value: target if _is_cuda(value) else value, (arguments, options))
        if function in (torch.tensor, torch.as_tensor) and options.get("device") == _META:
            made = function(*arguments, **options | {"device": None})
            return made if isinstance(made, GpuTensor) else made.to(_META)
        return function(*arguments, **options)

    def _differentiate(self, function, outputs, inputs=(), grad_outputs=None, **unused):
        """Call the engine itself, or this mode would be off while it runs."""
        is_backward = function is torch.Tensor.backward
        if is_backward:
            outputs, inputs, grad_outputs = (outputs,), (), (torch.ones_like(outputs),)
        elif isinstance(grad_outputs, torch.Tensor):
            grad_outputs = (grad_outputs,)
        with self:
            return torch.autograd.graph._engine_run_backward(
                outputs, grad_outputs, False, False, inputs, allow_unreachable=True, accumulate_grad=is_backward
            )


def _is_cuda(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


def _as_cpu(function):
    def call(*arguments, **options):
        arguments = ["cpu" if _is_cuda(value) else value for value in arguments]
        return function(*arguments, **{key: "cpu" if _is_cuda(value) else value for key, value in options.items()})

    return call


@contextmanager
def fake_gpu():
    """Yield a `FakeGpu`. Tensors that are made on the meta device are on it too, so a large model costs nothing."""
    gpu = FakeGpu()
    with ExitStack() as stack:
        for owner, name in (
            (torch.autocast, "__init__"),
            (torch, "is_autocast_enabled"),
            (torch, "get_autocast_dtype"),
        ):
            stack.enter_context(mock.patch.object(owner, name, _as_cpu(getattr(owner, name))))
        plans = functools.cache(attend._planned_calls.__wrapped__)  # none may outlast it
        stack.enter_context(mock.patch.object(attend, "_planned_calls", plans))
        stack.enter_context(mock.patch.object(runner, "kernel_problem", return_value=None))
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        stack.enter_context(gpu)
        stack.enter_context(_CudaCalls(gpu))
        yield gpu


def move_to_gpu(model):
    """Put a model's parameters and buffers on the fake GPU. They may be on the meta device."""
    moved = {}
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor not in moved:
                moved[tensor] = torch.empty(tensor.shape, dtype=tensor.dtype, device=DEVICE)
                if isinstance(tensor, torch.nn.Parameter):
                    moved[tensor] = torch.nn.Parameter(moved[tensor], tensor.requires_grad)
            setattr(module, name, moved[tensor])
    return model
