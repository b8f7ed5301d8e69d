"""Parsing file and directory names: suffixes, role words and split names."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePath

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
MEDICAL_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".dcm")
IMAGE_SUFFIXES = (
    *(".png", *JPEG_SUFFIXES, ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif", ".jp2", ".ppm", ".pgm", ".pbm"),
    *MEDICAL_SUFFIXES,
)
ARRAY_SUFFIXES = (".npy", ".npz")
SCORE_SUFFIXES = (*ARRAY_SUFFIXES, *IMAGE_SUFFIXES)


def _create_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


MASK_WORDS = _create_word_set(
    "mask masks msk label labels lbl gt gts groundtruth truth gtfine gtcoarse labelids ann anns anno annos annot "
    "annots annotation annotations seg segs segm segmap segmaps segmentation segmentations segmentationclass "
    "semantic target targets manual trimap trimaps"
)
IMAGE_WORDS = _create_word_set(
    "image images img imgs im photo photos picture pictures jpegimages original originals input inputs sat "
    "frame frames volume volumes dicom"
)
OUTPUT_WORDS = _create_word_set(
    "score scores logit logits prob probs pred preds prediction predictions refined "
    "viz vis visualization visualizations overlay overlays preview previews runs checkpoints"
)
ROLE_WORDS = (
    MASK_WORDS | IMAGE_WORDS | OUTPUT_WORDS | _create_word_set("data dir ground l lab jpeg jpg png rgb raw ome")
)
"""Words that describe a file's role or format, and do not identify its sample."""

_SPLIT_ALIASES = {
    "train": ("train", "training", "tr"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "ts"),
}
STANDARD_SPLITS = tuple(_SPLIT_ALIASES)
_SPLIT_BY_ALIAS = {alias: split for split, aliases in _SPLIT_ALIASES.items() for alias in aliases}
_WORD_PATTERN = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_COMPOUND_SPLIT_PATTERN = re.compile(rf"(train|valid|val|test)({'|'.join(sorted(MASK_WORDS | IMAGE_WORDS))})")


def get_suffix(path: PurePath) -> str:
    """Return the extension in lowercase. `.nii.gz` is one extension, and the last number of a DICOM UID is none."""
    suffix = ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()
    return "" if suffix[1:].isdecimal() else suffix


def get_stem(path: PurePath) -> str:
    """Return the file name without the extension that `get_suffix` gives."""
    return path.name[: len(path.name) - len(get_suffix(path))]


def normalize_name(name: str) -> str:
    """Return `name` case-folded and in Unicode NFC, for comparison across file systems."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Split `name` into lowercase tokens at separators, digits and capital letters.

    >>> split_words("labelsTr"), split_words("img2d_L"), split_words("valannot")
    (('labels', 'tr'), ('img', '2', 'd', 'l'), ('val', 'annot'))
    """
    tokens: list[str] = []
    for word in _WORD_PATTERN.findall(unicodedata.normalize("NFC", name)):
        compound = _COMPOUND_SPLIT_PATTERN.fullmatch(word.casefold())
        tokens += compound.groups() if compound else [word.casefold()]
    return tuple(tokens)


def normalize_split_name(name: str) -> str:
    """Map an alias such as `validation` to `train`, `val` or `test`. Other names are unchanged."""
    return _SPLIT_BY_ALIAS.get(name.casefold(), name)


def infer_split(parts: Iterable[str]) -> str | None:
    """Return the split named by the last of the path components `parts` that names one."""
    for part in reversed(list(parts)):
        for word in split_words(part):
            if word in _SPLIT_BY_ALIAS:
                return _SPLIT_BY_ALIAS[word]
    return None


@lru_cache(maxsize=4096)
def normalize_directories(directories: tuple[str, ...]) -> tuple[str, ...]:
    """Remove role words from `directories`, so that `images/val/city` equals `valid_masks/city`."""
    normalized = (
        "_".join(normalize_split_name(word) for word in split_words(part) if word not in ROLE_WORDS)
        for part in directories
    )
    return tuple(part for part in normalized if part)


def count_common_suffix(first: Iterable[str], second: Iterable[str]) -> int:
    """Count the trailing path components that `first` and `second` share.

    >>> count_common_suffix(["old", "Val", "ulm"], ["val", "ulm"])
    2
    """
    pairs = zip(reversed(list(first)), reversed(list(second)), strict=False)
    return sum(1 for _ in takewhile(lambda pair: normalize_name(pair[0]) == normalize_name(pair[1]), pairs))
