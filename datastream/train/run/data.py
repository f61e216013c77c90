"""Opening the data that a run names. A dataset needs no torch, so a mistyped path is refused at once."""

from pathlib import Path

from datastream.errors import ConfigError
from datastream.sample.samples import SampleSequence
from datastream.select.splitting import split_each
from datastream.store.dataset import Dataset, open_dataset
from datastream.store.mixture import Mixture
from datastream.store.subset import Subset
from datastream.train.config import TrainConfig
from datastream.train.run.config_file import RunRecord
from datastream.train.run.files import converted, is_raw
from datastream.wire.history import check_has_no_evaluation


def queue_url(config: TrainConfig) -> str | None:
    """Return the URL, if the data is a rollout queue."""
    urls = [source for source in config.sources if source.startswith(("grpc://", "grpc+"))]
    if urls and len(config.sources) > 1:
        raise ConfigError(f"{urls[0]} is a queue, which cannot be part of a mixture. Give it alone.")
    if urls and config.eval_share:
        raise ConfigError(f"{urls[0]} is a queue, so eval_share cannot hold a part of it out. Give eval_data instead.")
    return urls[0] if urls else None


def open_data(config: TrainConfig, resume: bool = False) -> SampleSequence:
    """Return the dataset, or the mixture of several, without what `eval_share` holds out of each."""
    record = RunRecord.read(Path(config.out).expanduser()) if resume and config.out else None
    released_split = record is not None and record.format_version == 1  # such a run goes on with the split that it had
    url = queue_url(config)
    if url:
        raise ConfigError(f"{url} is a queue, but this needs a dataset. Give the folder that it serves.")
    if not config.sources:
        raise ConfigError("there is no data to train on. Give DATA, or set data in the config file.")
    shares = config.dataset_shares
    stored = [_open_source(source, config) for source in config.sources]
    for dataset in stored:
        check_has_no_evaluation(dataset)
    datasets: list[SampleSequence] = list(stored)
    if config.eval_share:
        if len(set(config.sources)) < len(datasets):
            raise ConfigError("eval_share splits each dataset once, but one is given twice. Use mix to weigh it more.")
        named = {f"for {name}, eval_share": data for name, data in zip(config.sources, datasets, strict=True)}
        datasets = [kept for kept, _ in split_each(named, config.eval_share, config.seed, released_split)]
    if len(datasets) == 1 and not shares:
        return datasets[0]
    return Mixture(datasets, shares, by=config.mix_by, mixed_templates=config.mixed_templates)


def open_held_out(config: TrainConfig, data: SampleSequence | None) -> dict[str, SampleSequence]:
    """Return each set to evaluate on, by name. `data` is what `open_data` has returned."""
    held_out: dict[str, SampleSequence] = {
        name: _open_source(name, config, is_held_out=True) for name in config.eval_sources
    }
    if data is not None and config.eval_share:
        parts = [part.rest() for part in data.sources if isinstance(part, Subset)]
        held_out["(held out)"] = Mixture(parts, mixed_templates=config.mixed_templates)
    return held_out


def open_checked(location: str) -> Dataset:
    """Open a dataset that has targets."""
    dataset = open_dataset(location)
    return _with_targets(dataset, str(dataset.location))


def _open_source(source: str, config: TrainConfig, *, is_held_out: bool = False) -> Dataset:
    if not is_raw(source):
        return open_checked(source)
    return _with_targets(converted(source, config, is_held_out=is_held_out), "the converted data")


def _with_targets(dataset: Dataset, name: str) -> Dataset:
    if dataset.manifest.targets == 0:
        raise ConfigError(f"{name} has no trained token. Check the weights of its messages.")
    return dataset
