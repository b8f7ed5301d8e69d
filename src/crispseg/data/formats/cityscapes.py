"""The Cityscapes layout, with the benchmark's classes or custom ones."""

from pathlib import Path

from crispseg.core.class_matching import match_class_names
from crispseg.core.labels import LabelSet
from crispseg.data.dataset import Dataset
from crispseg.data.formats.mask_files import create_entries, read_pairs
from crispseg.data.formats.source import DatasetSource
from crispseg.io.filenames import infer_split
from crispseg.io.mask_decoding.codes import TRANSPARENT, pack_colors
from crispseg.io.mask_decoding.decoder import IGNORED, MaskDecoder
from crispseg.io.mask_decoding.histogram import compute_histogram
from crispseg.io.pairing import pair_files
from crispseg.utils.scanning import sample_evenly

CLASSES = {
    7: ("road", (128, 64, 128)),
    8: ("sidewalk", (244, 35, 232)),
    11: ("building", (70, 70, 70)),
    12: ("wall", (102, 102, 156)),
    13: ("fence", (190, 153, 153)),
    17: ("pole", (153, 153, 153)),
    19: ("traffic light", (250, 170, 30)),
    20: ("traffic sign", (220, 220, 0)),
    21: ("vegetation", (107, 142, 35)),
    22: ("terrain", (152, 251, 152)),
    23: ("sky", (70, 130, 180)),
    24: ("person", (220, 20, 60)),
    25: ("rider", (255, 0, 0)),
    26: ("car", (0, 0, 142)),
    27: ("truck", (0, 0, 70)),
    28: ("bus", (0, 60, 100)),
    31: ("train", (0, 80, 100)),
    32: ("motorcycle", (0, 0, 230)),
    33: ("bicycle", (119, 11, 32)),
}
"""The 19 scored classes, by their value in `labelIds` files. The other values up to 33 are ignored."""
LABELS = LabelSet([name for name, _ in CLASSES.values()], [color for _, color in CLASSES.values()], background=(255,))
FULL_SIZES = {"train": 2975, "val": 500, "train+val": 3475, None: 3475}
_IGNORED_COLORS = [
    *((0, 0, 0), (111, 74, 0), (81, 0, 81), (250, 170, 160), (230, 150, 140)),
    *((180, 165, 180), (150, 100, 100), (150, 120, 90), (0, 0, 90), (0, 0, 110)),
]


def read_cityscapes(source: DatasetSource) -> Dataset | None:
    """Read the `gtFine` or `gtCoarse` masks, preferring label ids to training ids and to colors."""
    pngs = source.list_annotation_files((".png",))
    postfixes = [f"_{grade}_{kind}.png" for grade in ("gtfine", "gtcoarse") for kind in _DECODERS]
    for postfix in postfixes:
        if masks := [path for path in pngs if path.name.lower().endswith(postfix)]:
            break
    else:
        return None
    images = [path for path in source.image_paths if path.stem.lower().endswith("_leftimg8bit")]
    images = images or [
        path for path in source.image_paths if not {"gtfine", "gtcoarse"} & set(path.stem.lower().split("_"))
    ]
    # Pairing sees each mask under the name that it shares with its image.
    masks_by_alias = {path.with_name(f"{path.name[: -len(postfix)]}.png"): path for path in masks}
    pairing = pair_files(images, list(masks_by_alias))
    pairs = {image: masks_by_alias[name] for image, name in pairing.pairs.items()}
    if not pairs:
        return None
    pairing.right_only[:] = [masks_by_alias[name] for name in pairing.right_only]
    source.report_unpaired(pairing)
    decoder = _DECODERS[postfix.split("_")[2].removesuffix(".png")]
    if _has_custom_table(source) or source.mask_values != "auto" or not _has_classes(list(pairs.values()), decoder):
        return source.create_dataset(*read_pairs(source, pairs), "Cityscapes layout")

    withheld = {image: mask for image, mask in pairs.items() if infer_split(source.get_directories(mask)) == "test"}
    if withheld and not _has_classes(list(withheld.values()), decoder):
        source.notes.append("The test split is skipped, because Cityscapes withholds its labels.")
        pairs = {image: mask for image, mask in pairs.items() if image not in withheld}
    entries = create_entries(source, pairs, decoder)
    return source.create_dataset(
        entries, LABELS, "Cityscapes", protocol="19 classes (void ignored)", full_sizes=FULL_SIZES
    )


def _has_custom_table(source: DatasetSource) -> bool:
    """Test for a class table other than the 19 classes in training order, which a model's `config.json` lists."""
    training_ids = list(range(len(LABELS)))
    for table in source.tables:
        rows = [row for row in table.rows if not row.is_excluded]
        if match_class_names([row.name for row in rows], LABELS.names) != training_ids:
            return True
    return False


def _has_classes(masks: list[Path], decoder: MaskDecoder) -> bool:
    """Test whether a sample of `masks` holds any class that the benchmark scores."""
    histogram = compute_histogram(sample_evenly(masks, 8))
    codes = histogram.colors if decoder.by_color else histogram.scalars
    return any(decoder.ids.get(code, IGNORED) != IGNORED for code in codes)


def _create_decoder(classes: list[int], ignored: list[int], by_color: bool = False) -> MaskDecoder:
    ids = dict.fromkeys(ignored, IGNORED) | {code: label for label, code in enumerate(classes)}
    return MaskDecoder(
        ids, len(LABELS), by_color, error_hint="If these are not Cityscapes' classes, pass a class table."
    )


_DECODERS = {
    "labelids": _create_decoder(list(CLASSES), [*range(34), 255]),
    "labeltrainids": _create_decoder(list(range(19)), [255]),
    "color": _create_decoder(
        [int(pack_colors(color)) for _, color in CLASSES.values()],
        [*(int(pack_colors(color)) for color in _IGNORED_COLORS), TRANSPARENT],
        by_color=True,
    ),
}
