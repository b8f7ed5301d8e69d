"""Drawing a montage (contact sheet) of samples with their masks overlaid, and a legend."""

from collections import Counter
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from crispseg.data.dataset import Dataset
from crispseg.data.inspection import Survey
from crispseg.io import convert_to_rgb, create_default_palette, overlay
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import map_files, sample_evenly

_TILE_SIZE, _GAP, _LINE_HEIGHT, _MAX_COLUMNS = 320, 12, 22, 4
_MAX_LEGEND_ROWS = 16
_BACKGROUND_COLOR, _TEXT_COLOR = (250, 250, 248), (30, 30, 30)
_IGNORE_COLOR = (255, 255, 255)


def draw_montage(dataset: Dataset, survey_result: Survey, count: int = 12) -> np.ndarray:
    """Draw up to `count` samples, selected to cover the rare classes, as one RGB image.

    The background is not tinted, and unlabeled pixels are white. A volume shows its slice with the most foreground.
    """
    selected = _select_samples(survey_result, count)
    results = zip(selected, map_files(partial(_draw_tile, dataset), selected), strict=True)
    tiles = [(dataset.entries[index].name, *tile) for index, tile in results if isinstance(tile, tuple)]
    if not tiles:
        raise InputError(f"No sample of {dataset.description} can be read, so there is nothing to draw.")
    legend = _create_legend(dataset, sorted({label for *_, visible_labels in tiles for label in visible_labels}))
    columns = max(min(len(tiles), _MAX_COLUMNS), 2)
    rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
    heights = [max(tile_image.height for _, tile_image, _ in row) + _LINE_HEIGHT + _GAP for row in rows]
    width, legend_rows = _GAP + columns * (_TILE_SIZE + _GAP), -(-len(legend) // (2 * columns))

    montage = Image.new(
        "RGB", (width, 2 * _GAP + _LINE_HEIGHT * (1 + legend_rows) + sum(heights) + _GAP), _BACKGROUND_COLOR
    )
    _draw_text(montage, _GAP, _GAP, dataset.description, width - 2 * _GAP)
    top = 2 * _GAP + _LINE_HEIGHT
    for row, height in zip(rows, heights, strict=True):
        for column, (name, tile_image, _) in enumerate(row):
            left = _GAP + column * (_TILE_SIZE + _GAP)
            montage.paste(tile_image, (left, top))
            _draw_text(montage, left, top + tile_image.height + 3, name, _TILE_SIZE)
        top += height
    for position, (name, color) in enumerate(legend):
        line, column = divmod(position, 2 * columns)
        left, y = _GAP + column * (_TILE_SIZE + _GAP) // 2, top + line * _LINE_HEIGHT
        ImageDraw.Draw(montage).rectangle((left, y + 1, left + 14, y + 15), color, _TEXT_COLOR)
        _draw_text(montage, left + 20, y, name, _TILE_SIZE // 2 - 20)
    return np.asarray(montage)


def _select_samples(survey_result: Survey, count: int) -> list[int]:
    """Select up to half of the samples for the rarest classes, and the others evenly over the data set."""
    selected: dict[int, None] = {}
    visible_labels: set[int] = set()
    sample_counts = Counter(label for labels in survey_result.labels_per_sample for label in labels)
    for label in sorted(sample_counts, key=sample_counts.__getitem__):
        if label not in visible_labels and len(selected) < count // 2:
            position = next(
                position for position, labels in enumerate(survey_result.labels_per_sample) if label in labels
            )
            selected[survey_result.usable_indices[position]] = None
            visible_labels.update(survey_result.labels_per_sample[position])
    remaining = [index for index in survey_result.usable_indices if index not in selected]
    return sorted([*selected, *sample_evenly(remaining, count - len(selected))])


def _draw_tile(dataset: Dataset, index: int) -> tuple[Image.Image, list[int]]:
    labels = dataset.labels
    _, image, mask = dataset[index]
    while mask.ndim > 2:
        axis = int(np.argmin(mask.shape))
        foreground = np.moveaxis(~np.isin(mask, [*labels.background, labels.ignore]), axis, 0)
        slice_index = int(foreground.reshape(len(foreground), -1).sum(1).argmax())
        image, mask = image.take(slice_index, axis), mask.take(slice_index, axis)
    scale = _TILE_SIZE / max(mask.shape)
    size = max(round(mask.shape[1] * scale), 1), max(round(mask.shape[0] * scale), 1)
    resized_image = Image.fromarray(convert_to_rgb(image)).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    ids = np.asarray(Image.fromarray(mask.astype(np.int32)).resize(size, Image.Resampling.NEAREST)).astype(mask.dtype)
    colors = {**dict(enumerate(_get_label_colors(dataset))), labels.ignore: _IGNORE_COLOR}
    transparent_labels = set(labels.background) - {labels.ignore}
    tile = overlay(np.asarray(resized_image), ids, colors, clear=transparent_labels)
    return Image.fromarray(tile), np.unique(ids).tolist()


def _get_label_colors(dataset: Dataset) -> list[tuple[int, ...]]:
    return [tuple(color) for color in dataset.labels.colors or create_default_palette(len(dataset.labels)).tolist()]


def _create_legend(dataset: Dataset, visible_labels: list[int]) -> list[tuple[str, tuple[int, ...] | None]]:
    labels, colors = dataset.labels, _get_label_colors(dataset)
    legend: list[tuple[str, tuple[int, ...] | None]] = []
    for label in visible_labels[: 2 * _MAX_COLUMNS * _MAX_LEGEND_ROWS]:
        if label == labels.ignore:
            legend.append(("unlabeled", _IGNORE_COLOR))
        elif label in labels.background:
            legend.append((labels.names[label], None))
        else:
            legend.append((labels.names[label], colors[label]))
    return legend


def _draw_text(montage: Image.Image, left: int, top: int, text: str, max_width: int) -> None:
    """Draw one line of text, truncated in the middle to `max_width` pixels."""
    font = ImageFont.load_default(14)
    text = truncated = " ".join(text.encode(errors="replace").decode().split())
    end_length = min(len(text), 200) // 2
    while end_length and font.getlength(truncated) > max_width:
        truncated, end_length = f"{text[:end_length]}...{text[-end_length:]}", end_length - 1
    ImageDraw.Draw(montage).text((left, top), truncated, _TEXT_COLOR, font)
