"""Processing many files, on all cores or on a Ray cluster, and resuming an interrupted run."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `run_tasks` imports neither Numba nor torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
