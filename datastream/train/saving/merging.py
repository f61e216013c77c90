"""The actor's weights as one model without adapters, a tensor at a time. The actor itself is left as it is."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from datastream.train.modules.lora import Adapters, key_of
from datastream.train.modules.sharding import whole


class MergedWeights:
    """The base model's weights with the active adapter, if `adapter` names it, merged in."""

    def __init__(self, adapters: Adapters, adapter: str | None) -> None:
        self._key = "" if adapter is None else key_of(adapter)
        self._wrappers = {} if adapter is None else adapters.wrappers_of(adapter)
        self.base: dict[str, Tensor] = adapters.base_state()
        declared = getattr(adapters.model, "all_tied_weights_keys", None) or {}
        self.ties = {name: other for name, other in declared.items() if {name, other} <= self.base.keys()}
        self.is_untied = not all(self._stay_equal(name, other) for name, other in self.ties.items())
        self.names = [name for name in self.base if self.is_untied or name not in self.ties]

    def _stay_equal(self, name: str, other: str) -> bool:
        """Whether two tied weights are still the same once the adapter is merged. Trained tokens' rows are shared."""
        wrappers = [self._wrappers.get(self._wrapper_path(each)) for each in (name, other)]
        first, second = (set() if wrapper is None else set(wrapper.parameters()) for wrapper in wrappers)
        base = {self.base[name], self.base[other]}
        return len(base) == 1 and first - base == second - base

    def _wrapper_path(self, name: str) -> str:
        """Return the path of the outermost adapted module that holds a weight, or ""."""
        paths = itertools.accumulate(name.split("."), "{}.{}".format)
        return next((path for path in paths if path in self._wrappers), "")

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each name with its whole weight. If the model is sharded, all ranks must take them all."""
        for path, names in itertools.groupby(self.names, self._wrapper_path):
            merged = self._merged(self._wrappers[path]) if path else {}
            for name in names:
                yield name, merged.pop(name.removeprefix(f"{path}.")) if path else whole(self.base[name])

    def _merged(self, wrapper: nn.Module) -> dict[str, Tensor]:
        """Let peft merge the adapter into a float32 copy of the one module."""
        copies = {}
        for weight in wrapper.parameters():
            dtype = torch.promote_types(weight.dtype, torch.float32)
            copies[id(weight)] = nn.Parameter(whole(weight).to(dtype, copy=True), requires_grad=False)
        own: Any = copy.deepcopy(wrapper, copies)
        if hasattr(own, "unload_and_optionally_merge_module"):
            merged = own.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=[self._key])
        else:
            own.merge(adapter_names=[self._key])
            merged = own.get_base_layer()
        return dict(merged.state_dict())
