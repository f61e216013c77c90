"""What a looped model must offer, and what it is handed."""

from typing import Protocol, TypeGuard

from torch import Tensor, nn


class Row(Protocol):
    """Tokens of one or more samples, in one row of t positions. Each sample's `position_ids` count from its start."""

    @property
    def input_ids(self) -> Tensor:
        """`[1, t]`"""

    @property
    def position_ids(self) -> Tensor:
        """`[1, t]`"""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend causally within each sample: `[1, heads, t, size]` to `[1, t, heads, size]`."""


class LoopedModel(Protocol):
    """What the trainer needs from a looped model.

    It has a fixed count of `loops`. `latent_size` is the width of its random first state, or 0.
    """

    @property
    def loops(self) -> int: ...

    @property
    def latent_size(self) -> int: ...

    def loop_states(self, row: Row, noise: Tensor | None, first_loop: int) -> Tensor:
        """Return what the head reads after each loop from `first_loop` on: `[loops - first_loop, 1, t, width]`.

        Positions may meet only in `row.attend`. `noise` is `[1, t, latent_size]`, standard normal.
        """

    def get_input_embeddings(self) -> nn.Embedding: ...

    def get_output_embeddings(self) -> nn.Linear: ...


def is_looped(model: object) -> TypeGuard[LoopedModel]:
    return hasattr(model, "loop_states")
