"""What a batch's images add to the inputs of a model's language part."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from datastream.errors import ConfigError
from datastream.model.attention.rows import PackedRow
from datastream.model.probe import image_probe
from datastream.model.traits import decoder_of, is_sharded
from datastream.sample.images.settings import ImageSettings
from datastream.stream.batch import Batch
from datastream.stream.upload import upload


def vision_modules(model: Any) -> list[nn.Module]:
    """Return the vision tower and what projects its output, or nothing for a model that reads only text."""
    if not hasattr(getattr(model, "base_model", None), "get_image_features"):
        return []
    decoder = decoder_of(model)
    return [child for child in model.base_model.children() if decoder not in child.modules()]


def tower_parameters(model: Any) -> list[nn.Parameter]:
    """Return the weights of the vision tower, without its projection into the language model."""
    if not vision_modules(model):
        raise ConfigError(f"freeze_vision is set, but a {type(model).__name__} has no vision tower. Leave it out.")
    tower = model.base_model.get_encoder(modality="image")
    return [weight for name, weight in tower.named_parameters() if "merger" not in name]  # Qwen's projection


def check_reads(model: Any, settings: ImageSettings) -> None:
    """Refuse a model that reads no images, or that marks their places with another token than the data does."""
    if not vision_modules(model):
        raise ConfigError(
            f"the data has images, but a {type(model).__name__} reads only text. Use a vision model, loaded with "
            "AutoModelForImageTextToText."
        )
    own = getattr(model.config, "image_token_id", None)
    if own != settings.placeholder:
        raise ConfigError(
            f"in the data, an image's placeholder is the token {settings.placeholder}, but in this model it is {own}. "
            "Convert the data with the model's own processor."
        )


class ImageInputs:
    """The features of a batch's images. The vision tower runs once, however many rows or samples use an image."""

    def __init__(self, model: Any, batch: Batch) -> None:
        assert batch.plan.images is not None
        self._model = model
        self._images = batch.plan.images
        self._device = batch["input_ids"].device
        modules = nn.ModuleList(vision_modules(model))
        pixels = batch.images
        if not pixels and is_sharded(modules):
            # A sharded tower gathers its weights in each pass, so a rank without an image must take one too.
            pixels = image_probe(model, self._images.settings).images
        self._features: Tensor | None = None
        self._deep: list[Tensor] = []
        if pixels:
            self._features, self._deep = self._encode(pixels)
        # Every rank's loss then reaches every weight, whether or not it has an image, as DDP and FSDP expect.
        trained = (w for w in modules.parameters() if w.requires_grad and not isinstance(w, DTensor))
        self._zero = sum(weight.flatten()[:0].sum() for weight in trained) if torch.is_grad_enabled() else 0
        self._positions = None if self._images.grids is None else self._rotary_positions(batch)

    def _encode(self, pixels: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        def flat(parts: Any) -> Tensor:
            return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])

        dtype = next(vision_modules(self._model)[0].parameters()).dtype
        pixels = pixels | {"pixel_values": pixels["pixel_values"].to(dtype)}
        output = self._model.base_model.get_image_features(**pixels, return_dict=True)
        features = flat(output.pooler_output)
        needed = int(self._images.features.max()) + 1
        if needed not in (0, len(features)):
            raise ConfigError(
                f"the batch has {needed} placeholders for images, but the model turns its images into {len(features)} "
                "tokens. Convert the data with the model's own processor."
            )
        return features, [flat(level) for level in getattr(output, "deepstack_features", None) or ()]

    def _rotary_positions(self, batch: Batch) -> Tensor:
        """Return `[3, positions]` for M-RoPE, which counts an image's rows and columns."""
        images, placement = self._images, batch.plan.placement
        rope_index = self._model.base_model.get_rope_index
        assert images.grids is not None
        positions = torch.from_numpy(placement.offsets().ravel()).repeat(3, 1)
        slots = placement.bounds.searchsorted(images.spans[:, 0], "right") - 1
        for slot in np.unique(slots).tolist():
            own = slice(placement.bounds[slot], placement.bounds[slot] + placement.lengths[slot])
            kinds = torch.from_numpy(images.features[None, own] >= 0).long()
            grids = torch.from_numpy(images.grids[images.spans[slots == slot, 2]])
            found, _ = rope_index(kinds * images.settings.placeholder, mm_token_type_ids=kinds, image_grid_thw=grids)
            positions[:, own] = found[:, 0]
        return positions

    def inputs(self, row: PackedRow) -> dict[str, Any]:
        """Return what takes the place of the row's `input_ids`."""
        embeddings = self._model.get_input_embeddings()(row.input_ids) + self._zero
        inputs: dict[str, Any] = {"input_ids": None}
        if self._positions is not None:
            inputs["position_ids"] = upload(self._positions.numpy()[:, None, row.places], self._device)
        if self._features is not None:
            wanted = np.where(row.places >= 0, self._images.features[row.places], -1)
            columns = upload(np.flatnonzero(wanted >= 0), self._device)
            rows = upload(wanted[wanted >= 0], self._device)
            embeddings = embeddings.index_copy(1, columns, _rows_of(self._features, rows)[None].to(embeddings.dtype))
            if self._deep:  # Qwen3-VL adds these to the hidden states of its first layers
                inputs["visual_pos_masks"] = upload(wanted[None], self._device) >= 0
                inputs["deepstack_visual_embeds"] = [_rows_of(level, rows) for level in self._deep]
        return inputs | {"inputs_embeds": embeddings}


def _rows_of(features: Tensor, rows: Tensor) -> Tensor:
    """Many samples may show one image, so the gradients of its features are added up in float32."""
    return features.to(torch.promote_types(features.dtype, torch.float32)).index_select(0, rows).to(features.dtype)
