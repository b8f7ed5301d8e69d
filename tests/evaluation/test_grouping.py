import numpy as np
import pytest
from scipy import ndimage

from crispseg import InputError, LabelSet, evaluate
from crispseg.data import Dataset, open_dataset
from crispseg.evaluation.grouping import find_groups
from crispseg.evaluation.tables import list_remarks
from tests.evaluation.helpers import create_scenes, write_geotiff


def create_photo(seed, shape=(48, 64)):
    noise = np.random.default_rng(seed).normal(size=(*shape, 3))
    return 128 + 200 * ndimage.gaussian_filter(noise, (4, 4, 0)) + 40 * ndimage.gaussian_filter(noise, (1, 1, 3))


def find_group_indices(names, images=None, groups="auto"):
    images = images or [create_photo(seed) for seed in range(len(names))]
    samples = [(name, image, np.zeros(image.shape[:2], np.uint8)) for name, image in zip(names, images, strict=True)]
    group_names = find_groups(Dataset.from_samples(samples, LabelSet.numbered(2)), groups, 1)
    return [list(dict.fromkeys(group_names)).index(name) for name in group_names]


@pytest.mark.parametrize(
    "template",
    [
        "patient{0:03}_{1}",
        "sub-{0:02}_ses-{1}_T1w",
        "case_{0:05}_slice_{1}",
        "video{0}/{1:05}",
        "Clip{2}_{1}",
        "{2}lake_frame{1:04}",
        "liver_{0}_z{1}",
        "{2}town_tile_{1}",
        "area{0}_x{3}_y{4}",
        "austin{0}_{3}_{4}",
        "photo{0}_jpg.rf.{1}f3a",
        "photo{0}_aug{1}",
    ],
)
def test_names_that_state_a_source_are_grouped(template):
    names = [
        template.format(source, part, "ABC"[source], 256 * (part // 2), 256 * (part % 2))
        for source in range(3)
        for part in range(4)
    ]
    assert find_group_indices(names) == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize(
    "template",
    [
        "{0}",
        "IMG_{0:04}",
        "photo ({0})",
        "case_{0:03}",
        "case_{0:03}_0000",
        "scene{0}",
        "200{1}_{0:06}",
        "ADE_val_{0:08}",
        "IMG_2024010{1}_1{0:05}",
        "{2}_{0}",
        "{2}/{0}",
        "study1/{0}",
        "textile_{0}",
        "staircase_{1}_{0}",
    ],
)
def test_ordinary_numbered_photos_stay_independent(template):
    names = [template.format(index, index % 3, ["cat", "dog"][index % 2]) for index in range(24)]
    assert find_group_indices(names) == list(range(24))


def test_numbered_frames_are_grouped_by_content():
    frames = [create_photo(video, (48, 200))[:, index : index + 64] for video in range(3) for index in range(30)]
    assert find_group_indices([f"{index:04}" for index in range(90)], frames) == np.repeat(range(3), 30).tolist()


@pytest.mark.parametrize("template", ["{0}_{1}", "{0}/{1}"])
def test_name_prefix_is_a_group_if_content_agrees(template):
    names = [template.format(source, index) for source in ("bear", "boat", "bus", "cow", "dog") for index in range(3)]
    tints = np.random.default_rng(0).uniform(-60, 60, (5, 3))
    images = [create_photo(index) + tints[index // 3] for index in range(15)]
    assert find_group_indices(names, images) == np.repeat(range(5), 3).tolist()


def test_near_duplicates_are_grouped_whatever_their_names():
    photo = create_photo(0)
    noisy_photo = photo + np.random.default_rng(1).normal(0, 2, photo.shape)
    copies = [photo, noisy_photo, 0.6 * photo + 9, photo[:, ::-1], np.rot90(photo), photo.repeat(2, 0).repeat(2, 1)]
    images = copies + [create_photo(seed) for seed in range(1, 9)]
    assert find_group_indices(list("abcdefghijklmn"), images) == [0] * 6 + list(range(1, 9))


def test_blank_slices_do_not_join_patients():
    images = [np.zeros((48, 64, 3)), create_photo(0), np.zeros((48, 64, 3)), create_photo(1)]
    assert find_group_indices(["patient1_0", "patient1_1", "patient2_0", "patient2_1"], images) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("none", [0, 1, 2]),
        ("directory", [0, 0, 1]),
        (r"_(\d)$", [0, 1, 0]),
        ({"a/x_1": 5, "a/x_2": 6, "b/x_1": 6}, [0, 1, 1]),
        (len, [0, 0, 0]),
    ],
)
def test_groups_argument_overrides_detection(groups, expected):
    assert find_group_indices(["a/x_1", "a/x_2", "b/x_1"], [create_photo(0)] * 3, groups) == expected


@pytest.mark.parametrize("groups", ["patient", "(", {"a": 1}, 3])
def test_invalid_groups_are_rejected(groups):
    with pytest.raises(InputError, match="groups="):
        find_group_indices(["a", "b"], groups=groups)


def test_repeated_frames_give_no_verdict():
    scenes, probs = create_scenes(1)
    _, image, mask = scenes[0]
    noise = np.random.default_rng(0).integers(0, 3, (20, *image.shape), np.uint8)
    dataset = Dataset.from_samples(
        [(f"clip_{index:04}", image + noise[index], mask) for index in range(20)], scenes.labels
    )
    evaluation = evaluate(dataset, probs=probs * 20, crf="short-range")
    assert "at least 5 independent groups, and these 20 images form 1" in evaluation.verdict
    assert "near-duplicates" in " ".join(list_remarks(evaluation))
    assert "helped" in evaluate(dataset, probs=probs * 20, crf="short-range", groups="none").verdict


@pytest.mark.parametrize(("name", "split", "group_count"), [("CamVid", "test", 2), ("CrackForest", None, 117)])
def test_real_data_sets_have_their_known_groups(real_data, name, split, group_count):
    dataset = open_dataset(real_data / name)
    assert len(set(find_groups(dataset.split(split) if split else dataset, "auto", 1))) == group_count


def test_georeferenced_tiles_are_grouped_if_they_touch(tmp_path):
    pytest.importorskip("rasterio")
    for index, easting in enumerate([0, 64, 128, 5000, 5032, 9000]):
        write_geotiff(tmp_path / f"images/{index}.tif", create_photo(index).astype(np.uint8), easting)
        write_geotiff(tmp_path / f"masks/{index}.tif", np.eye(48, 64, dtype=np.uint8), easting)
    assert find_groups(open_dataset(tmp_path), "auto", 1) == list("000335")
