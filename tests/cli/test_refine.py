import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from crispseg import CRF, InputError, refine
from crispseg.cli.app import main
from crispseg.io import read_image, read_mask, write_mask
from crispseg.tiling import refine_file
from tests.batch.helpers import read_files
from tests.io.helpers import AFFINE, TRANSFORM, write_geotiff, write_nifti

COLORS = np.array([[0, 0, 200], [250, 250, 0], [200, 0, 120]], np.uint8)


@pytest.fixture
def run_refine(scene, tmp_path, monkeypatch, capsys):
    """Return a function that runs `crispseg refine` on the scene's files, and returns the mask or the error message."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(scene.image).save("photo.png")
    np.save("probs.npy", scene.probs)
    np.save("logits.npy", np.log(scene.probs))

    def run_refine(line, out="mask.png", expected_status=0):
        actual_status = main(["refine", *line.split(), "--out", out, *([] if "--crf" in line else ["--crf", "psa"])])
        run_refine.stderr = capsys.readouterr().err
        assert actual_status == expected_status, run_refine.stderr
        return run_refine.stderr if expected_status else read_mask(out)

    return run_refine


def read_rgb(path):
    return np.asarray(Image.open(path).convert("RGB"))


@pytest.mark.parametrize("crf", ["auto", "deeplab", "none"])
def test_refine_matches_python_function(run_refine, scene, crf):
    np.save("coarse.npy", coarse := np.log(scene.probs)[:, ::4, ::4].astype(np.float16))
    expected = refine(scene.image, logits=coarse, crf={"auto": None, "none": CRF(())}.get(crf, crf))
    assert np.array_equal(run_refine(f"photo.png --logits coarse.npy --crf {crf} --save-crf crf.json"), expected.labels)
    assert CRF.load("crf.json") == expected.crf
    assert np.array_equal(run_refine("photo.png --logits coarse.npy --crf crf.json"), expected.labels)


def test_refine_reads_every_score_format(run_refine, scene):
    np.savez("both.npz", logits=np.log(scene.probs), probs=np.moveaxis(scene.probs, 0, -1), other=scene.probs[None])
    tifffile.imwrite("probs.tif", scene.probs, photometric="minisblack")
    for score_options in (
        "--probs probs.npy",
        "--logits both.npz",
        "--probs both.npz",
        "--probs both.npz --key other",
        "--probs probs.tif",
    ):
        assert np.array_equal(run_refine(f"photo.png {score_options}"), scene.truth), score_options
    Image.fromarray((scene.probs[2] * 255).astype(np.uint8)).save("disc.png")
    assert np.array_equal(run_refine("photo.png --probs disc.png"), scene.truth == 2)


def test_refine_writes_visible_binary_mask(run_refine, scene):
    np.save("rough.npy", scene.rough == 2)
    assert np.array_equal(run_refine("photo.png --labels rough.npy"), scene.truth == 2)
    assert read_rgb("mask.png")[scene.truth == 2].max(axis=1).min() > 200
    assert not read_rgb("mask.png")[scene.truth != 2].any()


@pytest.mark.parametrize("ids", [(2, 4, 13), (0, 128, 255), (7, 300, 40000)])
def test_refine_preserves_ids(run_refine, scene, ids):
    ids = np.array(ids, np.min_scalar_type(ids[-1]))
    Image.fromarray(ids[scene.rough]).save("rough.png")
    assert np.array_equal(run_refine("photo.png --labels rough.png"), ids[scene.truth])
    assert not run_refine.stderr


@pytest.mark.parametrize("name", ["smooth.png", "lossy.jpg"])
def test_refine_reads_antialiased_binary_mask_as_two_labels(run_refine, scene, name):
    Image.fromarray(scene.image.repeat(4, 0).repeat(4, 1)).save("photo.png")
    Image.fromarray((scene.rough == 2) * np.uint8(255)).resize((128, 96), Image.Resampling.BILINEAR).save(name)
    assert np.array_equal(run_refine(f"photo.png --labels {name}")[::4, ::4], (scene.truth == 2) * 255)


@pytest.mark.parametrize("mode", ["RGB", "P", "RGBA"])
@pytest.mark.parametrize("unknown", ["black", "0,0,0", "#000000"])
def test_refine_preserves_mask_colors(run_refine, scene, mode, unknown):
    color_mask = COLORS[scene.truth]
    color_mask[np.arange(24) % 6 > 2] = 0
    Image.fromarray(color_mask).convert(mode, palette=Image.Palette.ADAPTIVE).save("rough.png")
    run_refine(f"photo.png --labels rough.png --unknown {unknown}")
    assert np.array_equal(read_rgb("mask.png"), COLORS[scene.truth])


def test_refine_fills_transparent_pixels(run_refine, scene):
    alpha = np.broadcast_to((np.arange(24) % 6 < 3)[:, None] * np.uint8(255), (24, 32))
    Image.fromarray(np.dstack([COLORS[scene.truth], alpha])).save("rough.png")
    run_refine("photo.png --labels rough.png --unknown transparent")
    assert np.array_equal(read_rgb("mask.png"), COLORS[scene.truth])


@pytest.mark.parametrize(("ignore_id", "name"), [(255, "rough.png"), (-1, "rough.npy")])
def test_refine_fills_ignore_id_unless_declared_class(run_refine, scene, ignore_id, name):
    write_mask(name, np.where(np.arange(24)[:, None] % 6, ignore_id, scene.truth.astype(int)))
    assert np.array_equal(run_refine(f"photo.png --labels {name}"), scene.truth)
    assert "--unknown none" in run_refine.stderr
    assert np.array_equal(run_refine(f"photo.png --labels {name} --unknown {ignore_id}"), scene.truth)
    assert ignore_id in run_refine(f"photo.png --labels {name} --unknown none", "mask.npy")


def test_refine_applies_exif_orientation(run_refine, scene):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(scene.image)).save("turned.jpg", exif=exif, quality=100, subsampling=0)
    assert np.array_equal(run_refine("turned.jpg --probs probs.npy --overlay over.png"), scene.truth)
    assert read_image("over.png").shape == (24, 32, 3)


@pytest.mark.parametrize("tile_options", ["", "--tile 12"])
def test_refine_preserves_georeferencing_and_nodata(run_refine, scene, tile_options):
    channels = np.moveaxis(scene.image, -1, 0).astype(np.int16) * 8
    channels[:, :3] = -9999
    write_geotiff("map.tif", channels, nodata=-9999)
    write_geotiff("rough.tif", (scene.rough[None] == 2) * np.uint8(255))
    run_refine(f"map.tif --labels rough.tif --overlay over.jpg {tile_options}", "mask.tif")
    with rasterio.open("mask.tif") as file:
        assert (file.transform, file.crs.to_epsg()) == (TRANSFORM, 32616)
        mask = file.read(1, masked=True)
    assert np.array_equal(mask.mask, channels[0] < 0)
    assert np.array_equal(mask[3:], (scene.truth[3:] == 2) * 255)
    run_refine("map.tif --labels rough.tif")
    assert "A .tif file keeps it" in run_refine.stderr


@pytest.mark.parametrize("tile_options", ["", "--tile 16 --memory 1MB"])
def test_refine_preserves_affine_and_uses_spacing(run_refine, scene, tile_options):
    volume, probs = np.stack([scene.image[..., 1]] * 6, -1), np.stack([scene.probs] * 6, -1)
    write_nifti("scan.nii.gz", volume)
    write_nifti("probs.nii.gz", np.moveaxis(probs, 0, -1))
    mask = run_refine(
        f"scan.nii.gz --probs probs.nii.gz --crf short-range --overlay over.png {tile_options}", "mask.nii.gz"
    )
    expected = refine(volume, probs=probs, spacing=(0.9, 0.8, 3), crf="short-range")
    assert np.array_equal(mask, expected.labels)
    assert np.allclose(nibabel.load("mask.nii.gz").affine, AFFINE)
    assert read_image("over.png").shape == (24, 32, 3)


@pytest.mark.parametrize("crf", ["auto", "psa"])
def test_refine_adds_terms_to_any_crf(run_refine, crf):
    run_refine(f"photo.png --probs probs.npy --crf {crf} --save-crf plain.json")
    run_refine(f"photo.png --probs probs.npy --crf {crf} --add keep-area:reach=9 --iterations 3 --save-crf more.json")
    base_crf, extended_crf = CRF.load("plain.json"), CRF.load("more.json")
    assert (extended_crf.terms[:-1], extended_crf.terms[-1].reach, extended_crf.iterations) == (base_crf.terms, 9, 3)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("photo.png", "one of --logits"),
        ("photo.png --logits probs.npy --probs probs.npy", "--logits and --probs"),
        ("gone.png --logits logits.npy", "gone.png does not exist"),
        ("photo.png --probs logits.npy", "as --logits."),
        ("photo.png --labels probs.npy", "holds integers"),
        ("photo.png --probs probs.npy --label-axis 2", "--channel-axis and --label-axis"),
        ("photo.png --logits photo.png", "cannot hold logits"),
        ("photo.png --logits logits.npy --unknown 3", "--unknown applies to --labels"),
        ("photo.png --logits logits.npy --crf nice", "deeplab"),
        ("photo.png --logits logits.npy --add magic", "smoothness"),
        ("photo.png --logits logits.npy --add smoothness:sigma=-1,weight=1", "sigma cannot be -1"),
        ("photo.png --logits logits.npy --memory 2", "4GB"),
        ("photo.png --logits logits.npy --overlay photo.png", "overwrite the input"),
        ("photo.png --logits logits.npy --overlay over.txt", ".png"),
        ("photo.png --logits .", "two files or two directories"),
    ],
)
def test_refine_reports_invalid_input_in_one_line_and_writes_nothing(run_refine, tmp_path, line, expected_message):
    initial_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    message = run_refine(line, expected_status=1)
    assert expected_message in message
    assert message.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == initial_files


@pytest.mark.parametrize("output_name", ["mask.png", "overlay.jpg", "crf.json"])
def test_refine_replaces_only_own_unchanged_outputs(run_refine, tmp_path, output_name):
    line = "photo.png --probs probs.npy --overlay overlay.jpg --save-crf crf.json"
    run_refine(line)
    run_refine(f"{line} --crf deeplab")
    (tmp_path / output_name).write_text("edited")
    initial_files = read_files(tmp_path)
    assert "replace it with --force." in run_refine(line, expected_status=1)
    assert read_files(tmp_path) == initial_files
    run_refine(f"{line} --force")
    assert (tmp_path / output_name).read_bytes() != b"edited"


@pytest.mark.parametrize(("letterbox", "padding"), [("center", (4, 4)), ("top-left", (0, 8)), ("0,2,32,26", (2, 6))])
def test_refine_crops_letterboxed_scores(run_refine, scene, letterbox, padding):
    np.save("padded.npy", np.pad(scene.probs, ((0, 0), padding, (0, 0)), "edge"))
    assert np.array_equal(run_refine(f"photo.png --probs padded.npy --letterbox {letterbox}"), scene.truth)


def test_refine_keeps_ground_truth_at_default_output(run_refine, scene):
    write_mask("photo-mask.png", scene.rough)
    assert main(["refine", "photo.png", "--probs", "probs.npy"]) == 1
    with pytest.raises(InputError, match="force=True"):
        refine_file("photo.png", "photo-mask.png", probs="probs.npy")
    assert np.array_equal(read_mask("photo-mask.png"), scene.rough)


def test_refine_on_real_files(real_data, run_refine):
    photo, name = real_data / "CamVid/val/0016E5_07959.png", "0016E5_07959"
    truth = read_mask(real_data / f"CamVid/valannot/{name}.png")
    mask = run_refine(f"{photo} --logits {real_data}/scores/CamVid/val/{name}.npy --crf auto")
    assert (mask == truth)[truth < 11].mean() > 0.88
    annotation_path = real_data / "forms/densecrf/anno1.png"
    run_refine(f"{annotation_path.with_name('im1.png')} --labels {annotation_path} --unknown black --crf auto")
    is_labeled = read_rgb(annotation_path).any(axis=-1)
    assert read_rgb("mask.png").any(axis=-1).all()
    assert (read_rgb("mask.png") == read_rgb(annotation_path)).all(axis=-1)[is_labeled].mean() > 0.97


def test_refine_rejects_overexposed_photo_as_labels(run_refine):
    photo = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    photo[:10] = 255
    Image.fromarray(photo).save("sky.png")
    assert "not a mask" in run_refine("sky.png --labels sky.png", expected_status=1)


def test_refine_file_never_overwrites_input(run_refine):
    for outputs in ({"out": "photo.png"}, {"out": "./probs.npy"}, {"out": "a.png", "overlay": "a.png"}):
        with pytest.raises(InputError, match="overwrite"):
            refine_file("photo.png", probs="probs.npy", **outputs)
