from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from crispseg import refine_video
from crispseg.batch import refine_video_file
from crispseg.cli.app import main
from crispseg.io import read_mask
from crispseg.io.mask_video import read_mask_frames
from tests.refinement.video.clips import create_clip, jitter_masks

av = pytest.importorskip("av")

FRAMES, TRUTH = create_clip(20, shape=(64, 96))
MASKS = jitter_masks(TRUTH).astype(np.uint8)
TIMESTAMPS = [40 * index + 500 * (index > 3) for index in range(len(FRAMES))]


def write_video(path, frames, codec="ffv1", pixel_format="bgr0", rotation=None, container_options=None):
    with av.open(path, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 25)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt, context.time_base = pixel_format, Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(*rotation)
        for pixels, timestamp in zip(frames, TIMESTAMPS, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "gray" if pixels.ndim == 2 else "rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def read_masks(directory):
    return np.stack([read_mask(path) for path in sorted(Path(directory).glob("*.png"), key=lambda p: int(p.stem))])


def run_command(arguments):
    return main(["video", *arguments.split(), "--crf", "none"])


@pytest.fixture(scope="module")
def expected():
    return np.stack([result.labels for result in refine_video(FRAMES, labels=MASKS, crf="none")])


@pytest.fixture(autouse=True)
def sample_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, arrays in (("frames", FRAMES), ("masks", MASKS)):
        Path(name).mkdir()
        for index, array in enumerate(arrays):
            Image.fromarray(array).save(f"{name}/{index}.png", compress_level=0)
    np.save("masks.npy", MASKS)


@pytest.mark.parametrize("frames", ["frames", "frames.mkv", "frames.npy"])
@pytest.mark.parametrize("labels", ["masks", "masks.npy", "masks.npz", "masks.mkv", "colors.mkv"])
def test_every_source_gives_the_result_of_refine_video(frames, labels, expected):
    np.save("frames.npy", FRAMES)
    np.savez_compressed("masks.npz", MASKS)
    write_video("frames.mkv", FRAMES)
    write_video("masks.mkv", MASKS, pixel_format="gray")
    write_video("colors.mkv", MASKS[..., None] * np.uint8([200, 10, 30]))
    assert run_command(f"{frames} --labels {labels}") == 0
    assert_array_equal(read_masks("frames-masks"), expected)


def test_stack_of_coarse_logits_is_read_frame_by_frame():
    logits = np.stack([1 - MASKS, MASKS], 1)[..., ::2, ::2].astype(np.float16) * 6 - 3
    np.save("logits.npy", logits)
    assert run_command("frames --logits logits.npy -o out") == 0
    assert_array_equal(read_masks("out"), [result.labels for result in refine_video(FRAMES, logits=logits, crf="none")])


def test_masks_beside_jpeg_frames_are_not_frames():
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(f"masks/{index}.jpg", quality=95)
    assert run_command("masks --labels masks -o out") == 0
    assert np.count_nonzero(read_masks("out") != TRUTH) < 0.5 * np.count_nonzero(MASKS != TRUTH)


@pytest.mark.parametrize("kind", ["labels", "probs"])
def test_lossy_black_and_white_video_is_read(kind, expected):
    write_video("masks.mp4", 255 * MASKS, "h264", "yuv420p")
    assert run_command(f"frames --{kind} masks.mp4 -o out") == 0
    assert np.mean((read_masks("out") > 0) != expected) < 0.001


def test_video_outputs_are_lossless_and_keep_variable_timestamps(expected):
    write_video("frames.mkv", FRAMES)
    np.save("masks.npy", MASKS * np.uint16(300))
    assert run_command("frames.mkv --labels masks.npy -o out.mkv --overlay overlay.mp4") == 0
    for path in ("overlay.mp4", "out.mkv"):
        with av.open(path) as container:
            frames = list(container.decode(video=0))
        assert [round(1000 * frame.time) for frame in frames] == TIMESTAMPS
    assert_array_equal([frame.to_ndarray() for frame in frames], expected * np.uint16(300))


def test_odd_sized_frames_are_written_at_the_requested_rate():
    np.save("frames.npy", FRAMES[:, :63, :95])
    np.save("masks.npy", MASKS[:, :63, :95])
    assert run_command("frames.npy --labels masks.npy -o out.mkv --overlay overlay.mp4 --fps 10") == 0
    for path, shape in (("out.mkv", (63, 95)), ("overlay.mp4", (64, 96))):
        with av.open(path) as container:
            assert container.duration == 2 * av.time_base
            assert {(frame.height, frame.width) for frame in container.decode(video=0)} == {shape}


@pytest.mark.parametrize("scores_are_stored", [False, True])
@pytest.mark.parametrize(("degrees", "is_mirrored"), [(90, False), (-90, False), (180, False), (0, True)])
def test_rotation_metadata_is_applied(degrees, is_mirrored, scores_are_stored):
    def convert_to_stored(arrays):
        return np.rot90(arrays[:, :, ::-1] if is_mirrored else arrays, -degrees // 90, (1, 2))

    masks = TRUTH.copy()
    masks[0] = False  # The first frame does not show the orientation.
    write_video("frames.mov", convert_to_stored(FRAMES), "png", "rgb24", (degrees, is_mirrored))
    np.save("masks.npy", convert_to_stored(masks) if scores_are_stored else masks)
    assert run_command("frames.mov --labels masks.npy -o out") == 0
    assert np.mean(read_masks("out") != TRUTH) < 0.005


@pytest.mark.parametrize(
    ("name", "codec", "container_options"),
    [("a.mp4", "h264", None), ("a.mp4", "h264", {"movflags": "faststart"}), ("a.mkv", "ffv1", None)],
)
def test_truncated_video_is_refused_before_anything_is_written(name, codec, container_options, capsys):
    write_video(name, FRAMES, codec, "yuv420p", container_options=container_options)
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    assert run_command(f"{name} --labels masks -o out") == 1
    assert "truncated" in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("frames --labels short.npy", "has 20 frames, but short.npy has labels for 19"),
        ("frames --labels shifted", "no file with a matching name"),
        ("frames --labels masks -o out.mp4", "pass --overlay"),
        ("frames --labels masks -o masks", "would overwrite the inputs"),
        ("frames --labels masks --overlay overlay.png", "--overlay must end in"),
        ("frames --labels masks --fps 0", "--fps must be"),
        ("frames --labels ids.mp4", "lossless codec"),
        ("frames --labels levels.mp4", "cannot be recovered"),
        ("frames --logits ids.mp4", "cannot hold logits"),
        ("text.mp4 --labels masks", "not a video"),
        ("missing.mp4 --labels masks", "does not exist"),
        ("shifted/1.npy --labels masks", "need a time axis"),
    ],
)
def test_invalid_input_is_refused(arguments, message, capsys):
    np.save("short.npy", MASKS[1:])
    Path("text.mp4").write_text("no video")
    Path("shifted").mkdir()
    for index, mask in enumerate(MASKS, 1):
        np.save(f"shifted/{index}.npy", mask)
    write_video("ids.mp4", 3 * MASKS, "h264", "yuv420p")
    write_video("levels.mp4", np.where(MASKS, 255, 128).astype(np.uint8), "h264", "yuv420p")
    assert run_command(arguments) == 1
    assert message in capsys.readouterr().err


def interrupt_at_frame_11(completed_count, _):
    if completed_count == 11:
        raise KeyboardInterrupt


def test_interrupted_run_resumes_with_the_same_result(expected):
    with pytest.raises(KeyboardInterrupt):
        refine_video_file("frames", "out", labels="masks", crf="none", progress=interrupt_at_frame_11)
    assert refine_video_file("frames", "out", labels="masks", crf="none").skipped_count == 11
    assert_array_equal(read_masks("out"), expected)
    assert refine_video_file("frames", "out", labels="masks", crf="none").skipped_count == 20
    Image.fromarray(MASKS[0]).save("masks/19.png")
    assert refine_video_file("frames", "out", labels="masks", crf="none").skipped_count == 0


def test_interrupted_run_keeps_the_previous_video():
    refine_video_file("frames", "out/masks.mkv", labels="masks", crf="none", lookahead=0)
    contents = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(KeyboardInterrupt):
        refine_video_file("frames", "out/masks.mkv", labels="masks", crf="none", progress=interrupt_at_frame_11)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == contents


@pytest.mark.parametrize(("out", "edited"), [("out", "out/12.png"), ("out.mkv", "out.mkv")])
def test_edited_output_is_replaced_only_with_force(out, edited, capsys):
    assert run_command(f"frames --labels masks -o {out}") == 0
    Path(edited).write_bytes(b"corrected")
    assert run_command(f"frames --labels masks -o {out} --lookahead 2") == 1
    assert "--force" in capsys.readouterr().err
    assert Path(edited).read_bytes() == b"corrected"
    assert run_command(f"frames --labels masks -o {out} --force") == 0
    assert Path(edited).read_bytes() != b"corrected"


@pytest.mark.parametrize("level", [1, 255])
def test_gray_label_keeps_its_id_when_a_color_appears_later(tmp_path, level):
    frames = np.zeros((3, 16, 16, 3), np.uint8)
    frames[:, :4] = level
    frames[1, 8:] = 200, 0, 0
    write_video(tmp_path / "masks.mkv", frames)
    ids = np.stack([raster.pixels[()] for raster in read_mask_frames(tmp_path / "masks.mkv", "labels", {})])
    assert (ids[:, :4] == level).all()
    assert (ids[1, 8:] == (2 if level == 1 else 1)).all()
