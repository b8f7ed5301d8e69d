"""Reading and writing video files with PyAV."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crispseg.io.lazy_array import LazyArray
from crispseg.io.raster import ORIENTATIONS, Raster
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError, require_extra

with require_extra("video", "Reading or writing a video file"):
    import av

_LOSSLESS_CODECS = ("ffv1", "png", "apng", "gif", "rawvideo", "qtrle", "utvideo", "huffyuv", "ffvhuff", "magicyuv")
_EXIF_ORIENTATIONS = {(0, 0, 0): 1} | {transform: code for code, transform in ORIENTATIONS.items()}


class Timing(NamedTuple):
    """When a frame is shown, and the shape of its pixels."""

    timestamp: int
    duration: int
    time_base: Fraction
    """The unit of `timestamp` and `duration`, in seconds."""
    frame_rate: Fraction
    """The nominal rate of the whole video."""
    pixel_aspect_ratio: Fraction = Fraction(1)


@contextmanager
def _open_stream(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its main video stream, and convert FFmpeg's errors to `InputError`."""
    try:
        # A playlist could otherwise make FFmpeg open network addresses.
        with av.open(str(path.absolute()), container_options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise InputError(f"{path} has no video stream.")
            stream: Any = container.streams.best("video") or container.streams.video[0]
            if stream.codec_context is None:
                raise InputError(f"The codec of {path} is not supported. Convert it, or extract its frames.")
            stream.codec_context.thread_type = "SLICE"  # With frame threads, FFmpeg drops decoding errors.
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"{path} is truncated, damaged or not a video: {error.strerror}.") from error


def count_frames(path: Path, *, decode: bool) -> int:
    """Count the frames of a video. Without `decode`, packets are counted, which is fast and nearly always the same."""
    with _open_stream(path) as (container, stream):
        if decode:
            return sum(1 for _ in container.decode(stream))
        return sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)


def read_frames(path: Path, *, keep_gray_and_alpha: bool = False) -> Iterator[tuple[Raster, Timing]]:
    """Yield each frame as 8-bit RGB, oriented as a player shows it.

    With `keep_gray_and_alpha`, a gray video gives its stored values, and a video with alpha gives RGBA.
    """
    with _open_stream(path) as (container, stream):
        time_base, frame_rate = _to_fraction(stream.time_base), _to_fraction(stream.guessed_rate) or Fraction(25)
        aspect_ratio = _to_fraction(stream.sample_aspect_ratio) or Fraction(1)
        period, timestamp = max(1, round(1 / (frame_rate * time_base))), None
        is_lossy = stream.codec_context.codec.canonical_name not in _LOSSLESS_CODECS
        for frame in container.decode(stream):
            pixels = frame.to_ndarray(format=_select_format(frame.format) if keep_gray_and_alpha else "rgb24")
            channel_axis, orientation = -1 if pixels.ndim == 3 else None, _read_orientation(frame)
            raster = Raster(path, "bitmap", LazyArray.from_array(pixels), channel_axis, lossy=is_lossy)
            # Raw streams have no timestamps, and concatenated ones restart them.
            if timestamp is None or (frame.pts is not None and frame.pts > timestamp):
                timestamp = frame.pts or 0
            else:
                timestamp += period
            is_transposed = ORIENTATIONS.get(orientation, (0,))[0]
            ratio = 1 / aspect_ratio if is_transposed else aspect_ratio
            timing = Timing(timestamp, frame.duration or period, time_base, frame_rate, ratio)
            yield raster.apply_orientation(orientation), timing


def _to_fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator) if value else Fraction(0)


def _select_format(pixel_format: Any) -> str:
    if pixel_format.name.startswith("gray"):
        return "gray" if pixel_format.components[0].bits <= 8 else "gray16le"
    has_alpha = pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)
    return "rgba" if has_alpha else "rgb24"


def _read_orientation(frame: Any) -> int:
    """Convert a frame's display matrix, rounded to quarter turns and flips, to an EXIF orientation."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    x_from_x, y_from_x, _, x_from_y, y_from_y = np.frombuffer(side_data, np.int32, 5).tolist()
    if abs(y_from_x) > abs(x_from_x):
        return _EXIF_ORIENTATIONS[1, y_from_x < 0, x_from_y < 0]
    return _EXIF_ORIENTATIONS[0, y_from_y < 0, x_from_x < 0]


class VideoWriter:
    """Encodes frames of one size: label ids as lossless gray FFV1, or RGB images as H.264."""

    def __init__(self, container: Any, path: Path, label_dtype: np.dtype | None) -> None:
        self._container, self._path, self._label_dtype = container, path, label_dtype
        self._stream: Any = None
        self._shape: tuple[int, ...] = ()
        self._durations: dict[int, int] = {}

    def write_frame(self, pixels: np.ndarray, timing: Timing) -> None:
        if self._label_dtype is None:
            # Players need 4:2:0 chroma, which needs even sides.
            padding = [(0, size % 2) for size in pixels.shape[:2]]
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, [*padding, (0, 0)], "edge"), "rgb24")
        else:
            if not np.array_equal(ids := pixels.astype(self._label_dtype), pixels):
                raise InputError(
                    f"{self._path} holds ids from 0 to {np.iinfo(self._label_dtype).max}, but a frame has ids from "
                    f"{pixels.min()} to {pixels.max()}. Write a directory instead."
                )
            frame = av.VideoFrame.from_ndarray(ids, "gray" if ids.dtype == np.uint8 else "gray16le")
        if self._stream is None:
            self._stream, self._shape = self._add_stream(frame, timing), pixels.shape
        if pixels.shape != self._shape and self._label_dtype is not None:
            raise InputError(
                f"The frames change their size from {self._shape} to {pixels.shape}, which {self._path} cannot hold. "
                "Write a directory instead."
            )
        frame.pts, frame.time_base = timing.timestamp, timing.time_base
        self._durations[timing.timestamp] = timing.duration
        self._mux_packets(self._stream.encode(frame))

    def flush_encoder(self) -> None:
        self._mux_packets(self._stream.encode(None))

    def _mux_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)

    def _add_stream(self, frame: Any, timing: Timing) -> Any:
        if self._label_dtype is None:
            stream = self._container.add_stream("h264", timing.frame_rate, {"preset": "veryfast", "crf": "20"})
        else:
            stream = self._container.add_stream("ffv1", timing.frame_rate)
        codec = stream.codec_context
        codec.width, codec.height, codec.time_base = frame.width, frame.height, timing.time_base
        codec.pix_fmt = "yuv420p" if self._label_dtype is None else frame.format.name
        stream.time_base, codec.sample_aspect_ratio = timing.time_base, timing.pixel_aspect_ratio
        return stream


@contextmanager
def write_video(path: Path, label_dtype: np.dtype | None = None) -> Iterator[VideoWriter]:
    """Yield a writer of ids of `label_dtype`, or of images if that is None. `path` appears if the block succeeds."""
    with write_atomically(path) as temporary, av.open(str(temporary.absolute()), "w") as container:
        writer = VideoWriter(container, path, label_dtype)
        yield writer
        writer.flush_encoder()
