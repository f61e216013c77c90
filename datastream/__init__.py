"""datastream carries per-token training signal from chat files and RL rollouts to the gradient.

Each name loads its module on first use, so a process that only makes samples never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datastream.errors import DatastreamError as DatastreamError
    from datastream.errors import DatastreamWarning as DatastreamWarning
    from datastream.losses.causal_lm import per_token_ce as per_token_ce
    from datastream.losses.causal_lm import weighted_causal_lm_ce as weighted_causal_lm_ce
    from datastream.model.log_probs import LogProbModel as LogProbModel
    from datastream.model.step import evaluate as evaluate
    from datastream.model.step import step_backward as step_backward
    from datastream.sample.channel import Channel as Channel
    from datastream.sample.records import AdapterRef as AdapterRef
    from datastream.sample.sample import Sample as Sample
    from datastream.sample.samples import Samples as Samples
    from datastream.store.dataset import Dataset as Dataset
    from datastream.store.dataset import open_dataset as open_dataset
    from datastream.store.mixture import Mixture as Mixture
    from datastream.store.writer import write_dataset as write_dataset
    from datastream.stream.batch import Batch as Batch
    from datastream.stream.loading.loader import Loader as Loader
    from datastream.stream.parallel import Parallel as Parallel
    from datastream.stream.step import Step as Step
    from datastream.stream.stream import DataStream as DataStream

_MODULES = {
    "AdapterRef": "sample.records",
    "Batch": "stream.batch",
    "Channel": "sample.channel",
    "DataStream": "stream.stream",
    "Dataset": "store.dataset",
    "DatastreamError": "errors",
    "DatastreamWarning": "errors",
    "Loader": "stream.loading.loader",
    "LogProbModel": "model.log_probs",
    "Mixture": "store.mixture",
    "Parallel": "stream.parallel",
    "Sample": "sample.sample",
    "Samples": "sample.samples",
    "Step": "stream.step",
    "evaluate": "model.step",
    "open_dataset": "store.dataset",
    "per_token_ce": "losses.causal_lm",
    "step_backward": "model.step",
    "weighted_causal_lm_ce": "losses.causal_lm",
    "write_dataset": "store.writer",
}
__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'datastream' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"datastream.{_MODULES[name]}"), name)
        return globals()[name]
