import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# With a timeout above about 2,000,000 seconds, huggingface_hub's HTTP client can raise OverflowError.
if etag_timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(etag_timeout), 1_000_000))


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("CRISPSEG_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("CRISPSEG_DATA does not name the directory of real data")
    return Path(directory).resolve()


@pytest.fixture
def gpu_device():
    """A CUDA device, or with TRITON_INTERPRET=1 the simulated device that interprets the Triton kernels."""
    import torch

    from tests.backends.simulated_device import IS_INTERPRETED, simulate_device

    if IS_INTERPRETED:
        with simulate_device() as device:
            yield device
    elif torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        pytest.skip("there is no CUDA device")


@pytest.fixture
def scene():
    """Three flat regions, and scores whose argmax (`rough`) is the ground truth shifted by a pixel or two."""
    y, x = np.mgrid[:24, :32]
    truth = (x >= 10).astype(np.uint8)
    truth[(y - 12) ** 2 + (x - 21) ** 2 < 49] = 2
    colors = np.array([[40, 60, 200], [60, 180, 70], [220, 50, 40]])
    image = (colors[truth] + np.random.default_rng(0).integers(-4, 5, (24, 32, 3))).astype(np.uint8)
    rough = np.roll(truth, (1, 2), (0, 1))
    probs = np.where(np.arange(3)[:, None, None] == rough, 0.7, 0.15).astype(np.float32)
    return SimpleNamespace(image=image, truth=truth, rough=rough, probs=probs)
