"""Learn to denoise and to reconstruct images from noisy data alone, by SURE."""

import lazy_loader

# The public names are listed in __init__.pyi, and each loads on first use, so that the
# command line can answer without importing JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
