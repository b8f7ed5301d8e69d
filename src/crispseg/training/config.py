"""The settings of a training run. Importing this module does not load torch."""

import os
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from crispseg.training.recipes import RECIPES
from crispseg.utils.errors import InputError

Fraction = Annotated[float, Field(ge=0, le=1)]
CropSide = Annotated[int, Field(ge=32, le=8192)]

LINEAR_PROBE = "dinov2-linear"
DETECTOR = "fpn"
MUTABLE_ON_RESUME = frozenset(
    {"data", "out", "init", "coarse", "detector", "device", "workers", "cache_gb", "save_every"}
)
"""Settings that may change when a run resumes. For the paths among them, the contents are compared instead."""


class TrainConfig(BaseModel):
    """The settings of a training run. Omitted settings come from `recipe`.

    Examples
    --------
    >>> config = TrainConfig(data="CamVid", out="runs/first", recipe="bokeh-camvid", steps=100)
    >>> config.network, config.optimizer, config.steps
    ('bisenet', 'adam', 100)
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    data: Path | None = None
    """The labeled images, in any format that crispseg reads."""
    out: Path = Path("model")
    """The output directory. An interrupted run resumes from it."""
    recipe: str = "modern"
    """A named set of defaults for these settings."""
    data_options: dict[str, Any] = {}
    """Arguments of `open_dataset`, such as protocol and merge."""
    train_split: str | None = None
    """The training split. By default "train", or else every image."""
    val_split: str | None = None
    """The validation split. By default "val", or else a random holdout from the training images."""
    val_share: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """The fraction of images that is held out if the data has no validation split. 0 trains on all images."""

    network: str = "bisenet"
    """fcn32s, fcn16s, fcn8s, bisenet, hyperseg-s, hyperseg-l or dinov2-linear."""
    backbone: str | None = None
    """A timm model name; for dinov2-linear, a DINOv2 name or directory. By default the recipe's or network's."""
    network_options: dict[str, Any] = {}
    """Additional arguments of `create_network`."""
    pretrained: bool = True
    """Initialize the backbone with its pretrained weights, which are downloaded once."""
    init: Path | None = None
    """Initialize from this model's weights, where their shapes match. It also sets the default network and backbone."""
    max_side: NonNegativeInt | None = None
    """Downscale images to this longer side, also at prediction. 0 disables it. By default only large images."""

    steps: PositiveInt | None = 2000
    """The number of training batches."""
    epochs: PositiveFloat | None = None
    """Instead of steps: the number of times that each image is sampled."""
    batch_size: PositiveInt = 8
    """The number of crops per step, summed over all processes."""
    crop: tuple[CropSide, CropSide] = (256, 256)
    """Height and width of the training crops. One number means a square."""
    scale: tuple[PositiveFloat, PositiveFloat] = (0.75, 1.5)
    """The minimum and maximum random zoom factor."""
    flip: bool = True
    """Flip half of the crops horizontally. Class names with left and right disable this, unless it is set."""
    jitter: Fraction = 0.3
    """The maximum relative change of brightness, contrast and saturation."""
    rare_crops: Fraction = 0.5
    """The fraction of class-balanced crops, which contain a class sampled uniformly from those in the image."""

    loss: Literal["dice", "cross-entropy", "ohem", "summed"] = "dice"
    """Cross-entropy: plus soft Dice; alone; with online hard example mining; or summed over each image."""
    loss_stride: Literal[1, 3, 5] = 3
    """The loss uses every n-th row and column, which is faster and loses little, as neighbors are correlated."""
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    """The optimizer."""
    lr: PositiveFloat = 1.5e-3
    """The peak learning rate."""
    backbone_lr: NonNegativeFloat = 0.5
    """The backbone's learning rate, as a multiple of lr. For an FCN on vgg16 the default rate is at most 1e-4."""
    bias_lr: PositiveFloat = 1.0
    """The learning rate of biases and normalization layers, as a multiple of their layer's. They get no decay."""
    weight_decay: NonNegativeFloat = 0.05
    """Decoupled for adamw, and added to the gradient otherwise."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's first beta."""
    warmup: Fraction = 0.04
    """The fraction of the steps over which the learning rate rises linearly."""
    poly_power: NonNegativeFloat = 0.9
    """The learning rate decays as (1 - step / steps) to this power. 0 keeps it constant."""
    halve_every: PositiveFloat | None = None
    """Also halve the learning rate after every interval of this many epochs."""

    bokeh: Literal["true-masks", "predicted-masks"] | None = None
    """Train a second pass on dimmed images, whose background comes from the labels or from the first pass."""
    coarse: Path | None = None
    """The model of bokeh's first pass. Without it, one is trained first, with the same settings."""
    shrink: bool = False
    """Bokeh dims only the background far from any object."""
    fusion: bool = False
    """Bokeh averages the probabilities of its two passes."""
    background_rate: Fraction | None = None
    """Bokeh's fraction of background pixels. By default that of the training masks."""
    crf: str | None = None
    """The CRF that the saved model applies: auto, a preset name or a settings file."""
    joint: bool = False
    """Train the CRF as a layer, together with the network. Without crf it has the terms of the recipe."""
    crf_lr: NonNegativeFloat = 0.01
    """The peak learning rate of that layer, and of an FCN's guide and decoder heads."""
    detector: str | None = None
    """The CRF's detector: a directory, torchvision/NAME, OWNER/NAME or none. By default one is trained if needed."""
    aliases: dict[str, str | None] = {}
    """Maps a class of the detector to a label with a different name."""
    detector_steps: PositiveInt = 2000
    """The number of training batches of that detector."""
    detect: tuple[str, ...] = ()
    """The classes that a detector is trained to find. By default all but the background."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed of the initial weights, the crops and the holdout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Mixed precision. auto trains in bf16 if the hardware supports it, and validates in fp32."""
    device: Literal["auto", "cpu"] = "auto"
    """auto uses the GPU, if there is one."""
    validate_every: PositiveInt | None = None
    """Steps between validations. By default a tenth of the run, and at least 100."""
    save_every: NonNegativeFloat = 60
    """Seconds between checkpoints."""
    workers: NonNegativeInt | None = None
    """The number of threads that load batches. By default 0 on the CPU, and up to 8 with a GPU."""
    cache_gb: NonNegativeFloat = 2
    """The memory for decoded images in each training process, in GiB."""

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError("\n".join(dict.fromkeys(map(_format_validation_error, error.errors())))) from None

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe(cls, provided: dict[str, Any]) -> dict[str, Any]:
        name = provided.get("recipe") or (
            provided["network"] if provided.get("network") in (LINEAR_PROBE, DETECTOR) else "modern"
        )
        if not isinstance(name, str) or name not in RECIPES:
            raise ValueError(f"There is no recipe {name!r}. Choose one of: {', '.join(RECIPES)}")
        defaults = dict(RECIPES[name])
        if provided.get("network", defaults.get("network")) != defaults.get("network"):
            defaults.pop("backbone", None)
            defaults.pop("network_options", None)
        if provided.get("steps") or provided.get("epochs"):
            defaults |= {"steps": None, "epochs": None}
        return defaults | provided | {"recipe": name}

    @field_validator("crop", mode="before")
    @classmethod
    def _expand_square_crop(cls, crop: Any) -> Any:
        sides = crop if isinstance(crop, list | tuple) else [crop]
        return [*sides, *sides] if len(sides) == 1 else sides

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("Set either steps or epochs")
        if self.scale[0] > self.scale[1]:
            raise ValueError(f"scale is {self.scale}, but the minimum must come first")
        if not self.bokeh and (self.coarse or self.shrink or self.fusion or self.background_rate is not None):
            raise ValueError("coarse, shrink, fusion and background_rate are for bokeh. Set bokeh too")
        if self.network == DETECTOR and (self.init or self.bokeh or self.crf or self.joint or self.detector):
            raise ValueError(
                "init, bokeh, crf, joint and detector are for segmentation networks, but fpn is a detector"
            )
        if self.recipe.startswith("crf-fcn") and self.init is None:
            raise ValueError(
                f"The recipe {self.recipe} starts from a trained network. Train an fcn8s, and pass it as init"
            )
        if self.crf == "none" and self.detector not in (None, "none"):
            raise ValueError("A detector acts through the CRF, so crf cannot be none")
        if self.joint and (self.network == LINEAR_PROBE or self.crf in ("auto", "none")):
            raise ValueError(f"joint needs a CRF with fixed terms, and any network but {LINEAR_PROBE}")
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read a TOML file. Paths in it are relative to the file."""
        return cls(**read_settings(Path(path)) | overrides)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        settings = self.model_dump(exclude_unset=True)
        if changes.get("steps") or changes.get("epochs"):
            settings |= {"steps": None, "epochs": None}
        return type(self)(**settings | changes)


def read_settings(path: Path) -> dict[str, Any]:
    """Read the settings of a TOML file, with hyphens in keys replaced and paths resolved relative to the file."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Write paths in 'single quotes'.") from error
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    options = settings.get("data_options")
    for section, keys in ((settings, ("data", "out", "init", "coarse")), (options, ("images", "masks"))):
        for key in keys:
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = str(path.parent / Path(section[key]).expanduser())
    # These values are names, unless a file of that name exists next to the TOML file.
    for section, key in ((settings, "crf"), (settings, "detector"), (settings, "backbone"), (options, "classes")):
        if isinstance(section, dict) and isinstance(section.get(key), str) and (path.parent / section[key]).exists():
            section[key] = str(path.parent / section[key])
    return settings


def _format_validation_error(error: Mapping[str, Any]) -> str:
    if not error["loc"]:
        return error["msg"].removeprefix("Value error, ") + "."
    name = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        suggestions = get_close_matches(name, TrainConfig.model_fields, n=1)
        hint = f"Did you mean {suggestions[0]!r}?" if suggestions else "`crispseg train --help` lists them."
        return f"There is no training setting {name!r}. {hint}"
    return f"The training setting {name} is {error['input']!r}. {error['msg']}."
