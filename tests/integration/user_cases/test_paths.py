"""The user cases give one result as arrays, as tensors on the device path, in tiles and on the command line."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from crispseg import InputError, refine
from crispseg.cli.app import main
from crispseg.tiling import refine_tiled
from tests.core.helpers import create_disc_scene, create_instance_scene, create_padded_logits, create_probabilities


def create_cases(scene):
    """Return the image, the arguments and the expected labels of each case."""
    image, truth, rough, probs = scene.image, scene.truth, scene.rough, scene.probs
    logits, ids, gray = np.log(probs), np.array([2, 4, 13], np.uint8), image[..., 2]
    discs_image, discs = create_disc_scene()
    padded = create_padded_logits(discs, (54, 96), ((21, 21), (0, 0)))
    many_logits = np.full((182, 24, 32), -20, np.float32)
    many_logits[ids] = logits
    scribbles = np.where(np.arange(24)[:, None] % 6, np.uint8(255), truth)
    return {
        "probs": (image, {"probs": probs}, truth),
        "labels last, channels first": (np.moveaxis(image, -1, 0), {"logits": np.moveaxis(logits, 0, -1)}, truth),
        "batch of one": (np.moveaxis(image, -1, 0)[None], {"logits": logits[None]}, truth),
        "standardized image": ((image / 255 - 0.45) / 0.225, {"logits": logits}, truth),
        "signed 16-bit image": (image.astype(np.int16) * 8 - 1000, {"logits": logits}, truth),
        "window": (image.astype(np.int16) * 8 - 1000, {"logits": logits, "value_range": (-700, 800)}, truth),
        "eight channels": (np.tile(image, 3)[..., :8], {"probs": probs}, truth),
        "unnormalized": (image, {"probs": probs * np.random.default_rng(0).uniform(0.2, 1, (24, 32))}, truth),
        "sigmoid": (image, {"probs": probs[2]}, truth == 2),
        "probs as logits": (image, {"logits": probs}, truth),
        "one-hot": (image, {"probs": np.eye(3)[rough]}, truth),
        "coarse logits": (image, {"logits": logits[:, ::4, ::4]}, truth),
        "coarse probs": (image, {"probs": probs[:, ::2, ::2]}, truth),
        "larger scores": (image, {"logits": logits.repeat(3, 1).repeat(3, 2)}, truth),
        "182 labels": (image, {"logits": many_logits}, ids[truth]),
        "sparse ids": (image, {"labels": ids[rough]}, ids[truth]),
        "0/255 mask": (image, {"labels": (rough == 2) * np.uint8(255)}, (truth == 2) * 255),
        "255 beside ids": (image, {"labels": scribbles}, truth),
        "detected letterbox": (discs_image, {"logits": padded}, discs),
        "explicit letterbox": (discs_image, {"logits": padded, "letterbox": "center"}, discs),
        "volume": (
            np.stack([gray] * 6),
            {"probs": np.stack([probs] * 6, 1), "spacing": (5, 1, 1)},
            np.stack([truth] * 6),
        ),
    }


def create_invalid_cases(scene):
    """Return the image, the arguments and the expected error message of each case."""
    instances_image, _, masks = create_instance_scene()
    discs_image, discs = create_disc_scene()
    frames = np.stack([np.roll(discs_image, 20 * index, axis=1) for index in range(5)])
    frame_masks = np.stack([np.roll(discs, 20 * index, axis=1) for index in range(5)])
    frame_logits = np.stack([~frame_masks, frame_masks], axis=1) * 8.0 - 4
    return [
        (scene.image, {"probs": np.log(scene.probs)}, "must not be negative"),
        (scene.image, {"logits": np.log(scene.probs).swapaxes(1, 2)}, "swapped"),
        (scene.image, {"logits": np.where(scene.probs > 0.5, np.nan, -1)}, "NaN"),
        (instances_image, {"probs": np.stack([create_probabilities(mask) for mask in masks])}, "independent planes"),
        (discs_image, {"probs": create_probabilities(discs)[:, ::-1].copy()}, "flipped horizontally"),
        (frames, {"logits": frame_logits[..., ::4, ::4]}, "batch of 5"),
        (frames, {"logits": np.moveaxis(frame_logits, 1, -1)}, "batch of 5"),
    ]


@pytest.fixture
def upload():
    """Return a function that copies an array to the simulated accelerator."""
    torch = pytest.importorskip("torch")
    from tests.backends.simulated_device import simulate_device

    with simulate_device() as device:
        yield partial(torch.tensor, device=device)


@pytest.fixture(params=["arrays", "device", "tiles", "command line"])
def run_refine(request, tmp_path, capsys):
    """Return a function that refines through one path and returns the labels, or raises `InputError`."""

    def refine_arrays(image, arguments):
        return refine(image, **arguments, crf="psa").labels

    def refine_tensors(image, arguments):
        upload = request.getfixturevalue("upload")
        tensors = {name: upload(value) for name, value in arguments.items() if isinstance(value, np.ndarray)}
        return refine(upload(image), **arguments | tensors, crf="psa").labels.cpu().numpy()

    def refine_tiles(image, arguments):
        return refine_tiled(image, **arguments, crf="psa", tile=max(image.shape) // 2).labels

    def refine_files(image, arguments):
        np.save(tmp_path / "image.npy", image)
        command = ["refine", str(tmp_path / "image.npy"), "--out", str(tmp_path / "mask.npy"), "--crf", "psa"]
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                np.save(tmp_path / "scores.npy", value)
            text = (
                tmp_path / "scores.npy" if isinstance(value, np.ndarray) else ",".join(map(str, np.atleast_1d(value)))
            )
            command.append(f"--{name.replace('_', '-')}={text}")
        if main(command):
            raise InputError(" ".join(capsys.readouterr().err.split()))
        return np.load(tmp_path / "mask.npy")

    paths = {"arrays": refine_arrays, "device": refine_tensors, "tiles": refine_tiles, "command line": refine_files}
    return paths[request.param]


def test_every_path_recovers_the_ground_truth(scene, run_refine, subtests):
    for name, (image, arguments, expected) in create_cases(scene).items():
        with subtests.test(name):
            labels = run_refine(image, arguments)
            assert labels.shape == expected.shape
            assert (labels == expected).mean() >= 0.99


def test_every_path_refuses_invalid_scores(scene, run_refine, subtests):
    for image, arguments, message in create_invalid_cases(scene):
        with subtests.test(message), pytest.raises(InputError, match=message):
            run_refine(image, arguments)


@pytest.mark.parametrize("crf", [None, "psa"])
def test_device_path_reads_palette_and_masked_images(scene, upload, crf):
    logits = np.log(scene.probs)
    masked_image = np.ma.array(scene.image, mask=np.broadcast_to(np.arange(32)[:, None] < 11, (24, 32, 3)))
    for image in (Image.fromarray(scene.image).quantize(200), masked_image):
        actual, expected = (refine(image, logits=values, crf=crf) for values in (upload(logits), logits))
        assert_array_equal(actual.labels.cpu(), expected.labels)
        assert actual.crf == expected.crf


def test_device_path_prunes_labels(scene, upload):
    logits = np.concatenate([np.log(scene.probs), np.random.default_rng(0).uniform(-7, -6, (20, 24, 32))])
    actual, expected = (refine(scene.image, logits=values, crf="psa") for values in (upload(logits), logits))
    assert_array_equal(actual.probs.cpu()[3], actual.probs.cpu()[20])
    np.testing.assert_allclose(actual.probs.cpu(), expected.probs, atol=1e-4)
