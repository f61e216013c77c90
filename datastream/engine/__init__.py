"""From an agent's calls to rollouts, and from published weights to an engine. docs/online-rl.md is the guide."""

from datastream.engine.client import Episode, Recorder

__all__ = ["Episode", "Recorder"]
