import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg.io.pairing import list_files, pair_files, pair_predictions
from tests.data.helpers import write_file


def pair_names(left, right):
    pairing = pair_files(
        [Path(name) for name in left], [Path(name) for name in right], left_root=Path(), right_root=Path()
    )
    return {a.as_posix(): b.as_posix() for a, b in pairing.pairs.items()}, pairing


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("N.JPG", "N.png"),
        ("IMG_N.jpg", "img_N.PNG"),
        ("N.jpg", "N.jpg.png"),
        ("N.jpg", "N_mask.png"),
        ("img_N.png", "img_N_L.png"),
        ("imageN.tif", "maskN.tif"),
        ("N_sat.jpg", "N_mask.png"),
        ("N_training.tif", "N_manual1.gif"),
        ("a_N_leftImg8bit.png", "a_N_gtFine_labelIds.png"),
        ("case_N_0000.nii.gz", "case_N.nii.gz"),
        ("N.jpg", "00N.png"),
        ("N.jpg", "N_unet_v2.npy"),
        ("scan.v2.N.jpg", "scan.v2.N-gt.png"),
        ("é N.jpg", unicodedata.normalize("NFD", "É N.png")),
        ("道路N.jpg", "道路N_mask.png"),
        ("images/train/N/a.jpg", "train_masks/N/a.png"),
        ("N/image.png", "N/mask.png"),
        ("images/city/N.jpg", "N.npy"),
    ],
)
def test_pair_files_matches_common_naming_conventions(image, mask):
    expected = {image.replace("N", n, 1): mask.replace("N", n, 1) for n in ("1", "10", "11")}
    assert pair_names(list(expected), list(expected.values())[::-1])[0] == expected


def test_pair_files_rejects_similar_names():
    assert pair_names(["cat_1.jpg", "a_1.jpg", "1_23.jpg"], ["dog_1.png", "a_1_2.png", "12_3.png"])[0] == {}


def test_pair_files_prefers_exact_name():
    assert pair_names(["a.png", "a_L.png"], ["a_L.png"])[0] == {"a_L.png": "a_L.png"}


def test_pair_files_respects_splits_and_directories():
    pairs, pairing = pair_names(
        ["images/train/1.jpg", "images/x/1.jpg", "images/x/2.jpg", "images/y/3.jpg"],
        ["masks/val/1.png", "masks/x/2.png", "masks/x/3.png"],
    )
    assert pairs == {"images/x/2.jpg": "masks/x/2.png"}
    assert len(pairing.left_only) == 3
    assert len(pairing.right_only) == 2


def test_pair_files_reports_ambiguous_candidates():
    pairs, pairing = pair_names(["a.jpg"], ["a.npy", "a.png"])
    assert (pairs, pairing.ambiguous) == ({}, {Path("a.jpg"): [Path("a.npy"), Path("a.png")]})


@given(st.sets(st.tuples(st.sampled_from(["a", "b", "a/c"]), st.integers(0, 12)), min_size=1), st.randoms())
def test_pair_files_ignores_order(items, random):
    expected = {f"images/{directory}/{n}.jpg": f"labels/{directory}/{n}_mask.png" for directory, n in sorted(items)}
    masks = random.sample(list(expected.values()), len(expected))
    assert pair_names(list(expected), masks)[0] == expected


def test_list_files_skips_hidden_files_and_symlink_cycles(tmp_path):
    for name in ("a/1.PNG", "a/._1.PNG", "__MACOSX/a/1.png", ".ipynb_checkpoints/1.png", "a/Thumbs.db"):
        write_file(tmp_path / name, "")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list_files(tmp_path, [".png"]) == [tmp_path / "a" / "1.PNG"]


@pytest.mark.parametrize(("kind", "suffix"), [("probs", ".npz"), ("labels", ".nii.gz")])
@pytest.mark.parametrize("case", ["liver_001", "patientA"])
def test_pair_predictions_reads_nnunet_directory(case, kind, suffix):
    images = [Path(f"{case}_{channel:04d}.nii.gz") for channel in range(4)]
    pairing = pair_predictions(images, [Path(f"{case}.nii.gz"), Path(f"{case}.npz")], kind)
    assert (pairing.pairs, pairing.left_only, pairing.right_only) == ({images[0]: Path(case + suffix)}, [], [])
    assert pairing.extra_channels == {images[0]: images[1:]}


@pytest.mark.parametrize("mask", ["clip_0000.png", "clip_0000_mask.png", "clip_0.png"])
def test_pair_files_does_not_take_video_frames_for_channels(mask):
    _, pairing = pair_names(["clip_0000.jpg", "clip_0001.jpg"], [mask])
    assert pairing.extra_channels == {}


def test_pair_predictions_accepts_arrays_as_labels():
    images, files = [Path("a.jpg"), Path("b.jpg")], [Path("a.npy"), Path("a_mask.png"), Path("b.npy")]
    assert list(pair_predictions(images, files, "labels").pairs.values()) == files[1:]
