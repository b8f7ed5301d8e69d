import numpy as np
import torch
from PIL import Image

from crispseg.core.labels import LabelSet
from crispseg.data import Dataset
from crispseg.nn import Network, create_network
from crispseg.nn.networks.base import NetworkSpec
from crispseg.segmenter import Segmenter
from crispseg.training import Listener, TrainConfig, train

LABELS = LabelSet(["background", "disc", "bar"])
COLORS = np.array([[60, 90, 200], [220, 60, 40], [70, 200, 70]])
TINY_DINO_CONFIG = {"model_type": "dinov2", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
TINY_SETTINGS = {
    "network": "bisenet",
    "backbone": "test_resnet",
    "pretrained": False,
    "batch_size": 2,
    "crop": 64,
    "steps": 3,
}


def create_sample(seed, shape=(64, 64)):
    """Create an image of a red disc and a green bar on blue, and its mask."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(shape)
    center, top = rng.uniform(0.3, 0.7, 2) * shape, rng.integers(shape[0] * 3 // 4)
    mask = 2 * ((y >= top) & (y < top + shape[0] // 4)).astype(np.uint8)
    mask[np.hypot(y - center[0], x - center[1]) < min(shape) / 4] = 1
    return (COLORS[mask] + rng.integers(-9, 10, (*shape, 3))).astype(np.uint8), mask


def create_dataset(sample_count=6, first_seed=0, convert=lambda image: image, labels=LABELS):
    pairs = {f"{seed}": create_sample(seed) for seed in range(first_seed, first_seed + sample_count)}
    return Dataset.from_samples([(name, convert(image), mask) for name, (image, mask) in pairs.items()], labels)


def write_dataset(directory, sample_count=6, first_seed=0):
    for kind in ("images", "masks"):
        (directory / kind).mkdir(parents=True)
    for name, image, mask in create_dataset(sample_count, first_seed):
        Image.fromarray(image).save(directory / "images" / f"{name}.png")
        Image.fromarray(mask).save(directory / "masks" / f"{name}.png")
    (directory / "classes.txt").write_text("\n".join(LABELS.names))
    return directory


def create_tiny_network(name="fcn8s", num_labels=3, seed=0, **options):
    torch.manual_seed(seed)
    if name == "dinov2-linear":
        return create_network(name, num_labels, config=TINY_DINO_CONFIG, **options)
    backbone = "test_efficientnet" if name.startswith("hyperseg") else "test_resnet"
    return create_network(name, num_labels, backbone=backbone, **options)


def create_tiny_segmenter(name="fcn8s", **options):
    return Segmenter(create_tiny_network(name), LABELS, **{"precision": "fp32"} | options)


class NearestColorNetwork(Network):
    """Classifies each pixel by its color, so that the expected labels are known, and records its inputs."""

    size_multiple = 1

    def __init__(self):
        super().__init__(3, (0,), (1,))
        self.spec = NetworkSpec(name="nearest", num_labels=3)
        self.inputs = []

    def compute_score_maps(self, images):
        self.inputs.append(images)
        return [-10 * (images[:, None] - torch.tensor(COLORS / 255).float()[..., None, None]).square().sum(2)]


class RecordingListener(Listener):
    def __init__(self, interrupt_step=None):
        self.text, self.steps, self.interrupt_step = "", [], interrupt_step

    def note(self, message):
        self.text += message + "\n"

    def advance(self, stage, done, total):
        if stage == "Training":
            self.steps.append(done)
            if done == self.interrupt_step:
                raise KeyboardInterrupt


def create_color_segmenter(**options):
    return Segmenter(NearestColorNetwork(), LABELS, precision="fp32", **options)


def run_training(out, dataset=None, listener=None, restart=False, validation=None, **settings):
    config = TrainConfig(out=out, **TINY_SETTINGS | settings)
    return train(config, dataset=dataset or create_dataset(), validation=validation, listener=listener, restart=restart)


def compute_accuracy(segmenter):
    image, mask = create_sample(99)
    return (segmenter.predict(image) == mask).mean()
