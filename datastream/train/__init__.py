"""The bundled trainer.

Each name in __init__.pyi loads its module on first use, so that a rollout worker finds its weights without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
