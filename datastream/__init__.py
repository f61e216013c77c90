"""datastream carries per-token training signal from chat files and RL rollouts to the gradient.

Each name in __init__.pyi loads its module on first use, so a process that only makes samples never imports torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
