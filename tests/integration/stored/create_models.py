"""Write `models-0.2.0.tar.xz`: model directories, unfinished training runs and their expected outputs.

Run this script with crispseg 0.2.0 on `PYTHONPATH`. All but a few channels of each layer are zero and receive no
gradient, so the archive compresses to a small fraction of its size.
"""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import crispseg.nn

ARCHIVE = Path(__file__).resolve().with_name("models-0.2.0.tar.xz")
ACTIVE_CHANNEL_COUNT = 6
COMMON = {"data": "data", "batch_size": 2, "crop": 64, "precision": "fp32", "device": "cpu", "save_every": 0}
UNTRAINED = {"backbone": "test_resnet", "pretrained": False}
RUNS = {
    "plain": COMMON | UNTRAINED | {"network": "fcn8s", "steps": 30, "lr": 0.02},
    "detector": COMMON | UNTRAINED | {"recipe": "fpn", "steps": 30, "network_options": {"width": 8, "proposals": 16}},
    "joint": COMMON | {"recipe": "crf-fcn", "init": "plain", "detector": "detector", "steps": 4},
}
create_dense_network = crispseg.nn.create_network


def create_sparse_network(*args, **options):
    network = create_dense_network(*args, **options)
    for parameter in network.parameters():
        for axis, length in enumerate(parameter.shape[:2]):
            if length > 12:
                parameter.data.narrow(axis, ACTIVE_CHANNEL_COUNT, length - ACTIVE_CHANNEL_COUNT).zero_()
    return network


def write_dataset():
    y, x = np.indices((64, 64))
    for name in ("images", "masks"):
        Path("data", name).mkdir(parents=True)
    for index in range(5):
        mask = 2 * (abs(y - 10 - 9 * index) < 8).astype(np.uint8)
        mask[np.hypot(y - 40 + 4 * index, x - 20 - 5 * index) < 15] = 1
        image = np.array([[60, 90, 200], [220, 60, 40], [70, 200, 70]])[mask] + (x + y)[..., None] // 8
        Image.fromarray(image.astype(np.uint8)).save(f"data/images/{index}.png")
        Image.fromarray(mask).save(f"data/masks/{index}.png")
    Path("data/classes.txt").write_text("background\ndisc\nbar\n")


def write_models():
    from crispseg import Detector, Segmenter, train, train_detector
    from crispseg.segmenter import Preprocessing
    from crispseg.training import Listener, TrainConfig

    class Interrupter(Listener):
        def advance(self, stage, done, total):
            if stage == "Training" and done == total - 1:
                raise KeyboardInterrupt

    for name, settings in RUNS.items():
        train_model = train_detector if name == "detector" else train
        with contextlib.suppress(KeyboardInterrupt):
            train_model(TrainConfig(**settings, out=f"unfinished-{name}"), listener=Interrupter())
        train_model(TrainConfig(**settings, out=name))
        for directory in (name, f"unfinished-{name}"):
            shutil.rmtree(Path(directory, "logs"))  # The event files contain the host name.
        shutil.rmtree(Path(name, "last"))

    plain, joint = (Segmenter.load(name, precision="fp32") for name in ("plain", "joint"))
    plain.replace(preprocessing=Preprocessing(value_range=(-100, 900), max_side=40)).save("16-bit")
    image = np.array(Image.open("data/images/2.png"))[8:56]
    detections = Detector.load("detector", precision="fp32").detect(image, plain.labels)
    wide_image = image.astype(np.int16) * 5 - 300
    wide_image[3, 3], wide_image[9, 9] = 30000, -9999
    np.savez(
        "expected.npz",
        image=image,
        wide_image=wide_image,
        plain_logits=plain.logits(image)[:, ::4, ::4],
        plain_labels=plain.predict(image),
        wide_logits=Segmenter.load("16-bit", precision="fp32").logits(wide_image)[:, ::4, ::4],
        joint_probs=joint.refine(image, exact=True).probs[:, ::4, ::4],
        joint_labels=joint.predict(image),
        boxes=detections.boxes,
        scores=detections.scores,
    )
    digests = {"plain": plain.digest, "joint": joint.digest, "detector": joint.detector.digest}
    Path("runs.json").write_text(json.dumps({"settings": RUNS, "digests": digests}))


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    crispseg.nn.create_network = create_sparse_network
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_dataset()
        write_models()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=clear_owner)
