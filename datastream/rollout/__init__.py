"""From an agent's turns and rewards to samples with advantages. docs/rollouts.md is the guide."""

from datastream.rollout.advantages import filter_zero_advantages, group_advantages
from datastream.rollout.builder import RolloutBuilder
from datastream.rollout.merge import merge_turns
from datastream.rollout.routing import share_prompt_routing

__all__ = ["RolloutBuilder", "filter_zero_advantages", "group_advantages", "merge_turns", "share_prompt_routing"]
