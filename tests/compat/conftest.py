from importlib import import_module

import pytest


@pytest.fixture(scope="session")
def original():
    reason = "pydensecrf is not built: scripts/build_pydensecrf.py needs a C++ compiler"
    densecrf = pytest.importorskip("pydensecrf.densecrf", reason=reason)
    # Cython 3.1 and later define these constants only on their enums.
    vars(densecrf).update(densecrf.KernelType.__members__, **densecrf.NormalizationType.__members__)
    import_module("pydensecrf.utils")
    package = import_module("pydensecrf")
    assert package.__name__ == "pydensecrf"
    return package
