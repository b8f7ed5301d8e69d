"""The options of `crispseg refine`, besides its files."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, override

from cyclopts import Group, Parameter, validators

from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.crf.model import CRF
    from crispseg.crf.terms import Term


@Parameter(name="*", group=Group("Settings", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class SettingOptions:
    """The CRF to run.

    Parameters
    ----------
    crf
        auto selects settings from the input. Otherwise a preset (pydensecrf, deeplab, psa, ...), a JSON file from
        `crispseg tune` or --save-crf, or none.
    max_boundary_error
        How far the input's boundaries may be from the true ones, in pixels. By default it is estimated.
    sam
        First let SAM 2 correct each large object. It downloads a model, and takes seconds per image on a CPU.
    sam_model
        The name or directory of another SAM 2 model than facebook/sam2.1-hiera-tiny. It implies --sam.
    add
        An additional term, with any of its parameters: contrast, superpixels:size=400,weight=2, keep_area:reach=30.
        Repeatable.
    iterations
        The number of mean-field iterations, instead of the number in the settings.
    exact
        Disable the approximations that speed up inference.
    """

    crf: str = "auto"
    max_boundary_error: float | None = None
    sam: Annotated[bool, Parameter(negative=(), show_default=False)] = False
    sam_model: str | None = None
    add: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    iterations: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=10_000))] = None
    exact: Annotated[bool, Parameter(negative=(), show_default=False)] = False

    def get_arguments(self) -> dict[str, Any]:
        """Return the arguments for `refine_file`."""
        from crispseg.crf.auto.default import apply_max_boundary_error
        from crispseg.crf.parsing import parse_crf

        crf, adjustment = parse_crf(self.crf), CRFAdjustment(tuple(map(parse_term, self.add)), self.iterations)
        if self.max_boundary_error is not None:
            crf = apply_max_boundary_error(crf, self.max_boundary_error)
        sam = self.sam_model or self.sam or None
        adjust = adjustment if crf is None and adjustment != CRFAdjustment() else None
        return {"crf": crf and adjustment(crf), "adjust": adjust, "exact": self.exact, "sam": sam}


@dataclass(frozen=True)
class CRFAdjustment:
    """Applies --add and --iterations to a CRF."""

    terms: "tuple[Term, ...]" = ()
    iterations: int | None = None

    def __call__(self, crf: "CRF") -> "CRF":
        iterations = crf.iterations if self.iterations is None else self.iterations
        return crf.replace(terms=(*crf.terms, *self.terms), iterations=iterations)

    @override
    def __repr__(self) -> str:
        return f"Change(terms={self.terms!r}, iterations={self.iterations!r})"  # Journals store a digest of this text.


def parse_term(text: str) -> "Term":
    """Parse a term's kind and parameters. Slashes separate the values of a sequence.

    >>> parse_term("smoothness:sigma=1/2, weight=3").sigma
    (1.0, 2.0)
    """
    from crispseg.crf.terms import TERMS

    kind, _, parameters = (part.strip() for part in text.partition(":"))
    kind = kind.lower().replace("-", "_")
    pairs = [[part.strip() for part in pair.split("=")] for pair in parameters.split(",") if pair.strip()]
    if kind not in TERMS or any(len(pair) != 2 for pair in pairs):
        raise InputError(
            f"--add is {text!r}. Expected KIND or KIND:NAME=VALUE,NAME=VALUE, where KIND is one of {', '.join(TERMS)}."
        )
    return TERMS[kind](**{name.replace("-", "_"): _parse_value(value) for name, value in pairs})


def _parse_value(text: str) -> Any:
    try:
        return json.loads(f"[{text.replace('/', ',')}]" if "/" in text else text)
    except ValueError:
        return text


@Parameter(name="*", group=Group("Reading the files", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How to interpret the input files.

    Parameters
    ----------
    unknown
        The id or color of unlabeled pixels in --labels: 255, black, 0,0,0, transparent or none. auto uses -1, 255 or
        the file's nodata value if it occurs together with class ids.
    confidence
        The probability that a pixel of --labels is correct.
    key
        The name of the scores in a .npz file.
    nodata
        The image value that marks pixels without data, instead of the file's own.
    spacing
        The voxel size along each axis, as in 5,1,1, instead of the file's own. Sigmas are in its units.
    value_range
        The image values that map to black and white, as in 0,3000. Values outside the range are clipped.
    channel_axis
        The channel axis of the image, or none.
    label_axis
        The label axis of the scores, or none.
    letterbox
        Where the image lies in padded scores: center, top-left, a box X0,Y0,X1,Y1 in the scores' pixels, or stretch
        for no padding. By default it is inferred.
    score_orientation
        Whether the model saw a photo after its EXIF rotation (displayed) or before it (stored).
    check_alignment
        Refuse scores that appear flipped or rotated relative to the image.
    """

    unknown: str = "auto"
    confidence: float = 0.7
    key: str | None = None
    nodata: float | None = None
    spacing: str | None = None
    value_range: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    channel_axis: str = "auto"
    label_axis: str = "auto"
    letterbox: str | None = None
    score_orientation: Literal["auto", "displayed", "stored"] = "auto"
    check_alignment: bool = True

    def get_arguments(self) -> dict[str, Any]:
        """Return the arguments for `refine_file`."""
        return vars(self) | {
            "spacing": _parse_numbers(self.spacing, "--spacing"),
            "value_range": _parse_numbers(self.value_range, "--value-range"),
            "channel_axis": _parse_axis(self.channel_axis, "--channel-axis"),
            "label_axis": _parse_axis(self.label_axis, "--label-axis"),
            "letterbox": _parse_numbers(self.letterbox, "--letterbox")
            if "," in (self.letterbox or "")
            else self.letterbox,
        }


def _parse_numbers(text: str | None, option: str) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.replace(",", " ").split()))
    except ValueError:
        raise InputError(f"{option} is {text!r}. Expected numbers separated by commas.") from None


def _parse_axis(text: str, option: str) -> int | str | None:
    try:
        return {"auto": "auto", "none": None}[text.lower()] if text.isalpha() else int(text)
    except (KeyError, ValueError):
        raise InputError(f"{option} is {text!r}. Expected an axis such as 0 or -1, or none.") from None


@Parameter(name="*", group=Group("Resources", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class ResourceOptions:
    """The resources to use.

    Parameters
    ----------
    memory
        The memory limit of the whole run, as in 8GB. An image that needs more is refined in overlapping tiles. The
        default is 2GB, or for a directory 2GB per worker.
    tile
        The longest side of a tile, instead of the size that --memory allows.
    threads
        The number of threads per image. By default, the cores are divided among the workers.
    """

    memory: str | None = None
    tile: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None
    threads: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None

    def get_arguments(self) -> dict[str, Any]:
        """Return the arguments for `refine_file`."""
        return {name: value for name, value in vars(self).items() if value is not None}


DEFAULT_SETTINGS, DEFAULT_INPUT_OPTIONS, DEFAULT_RESOURCES = SettingOptions(), InputOptions(), ResourceOptions()
