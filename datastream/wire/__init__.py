"""Samples as bytes, and a durable queue between rollout workers and trainer ranks. docs/online-rl.md is the guide.

Each name in __init__.pyi loads its module on first use, so that a worker does not import the server.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
