"""`crispseg refine-instances`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from crispseg.cli.common import ForceFlag
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.io.raster import Raster
    from crispseg.refinement.instances import InstanceRefinement


def refine_instances(
    image: Path,
    /,
    *,
    masks: Path | None = None,
    logits: Path | None = None,
    probs: Path | None = None,
    boxes: Path | None = None,
    class_ids: Path | None = None,
    scores: Path | None = None,
    out: Annotated[tuple[Path, ...], Parameter(alias="-o", show_default=False)] = (),
    overlap: Literal["keep", "resolve"] = "keep",
    semantic: Annotated[bool, Parameter(negative=())] = False,
    tolerance: float | None = None,
    threshold: float = 0.5,
    letterbox: str | None = None,
    score_orientation: Literal["auto", "displayed", "stored"] = "auto",
    check_alignment: bool = True,
    value_range: str | None = None,
    crf: str = "auto",
    max_boundary_error: float | None = None,
    sam: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    sam_model: str | None = None,
    threads: int | None = None,
    force: ForceFlag = False,
) -> None:
    """Refine the instance masks, multi-label sigmoids or activation maps of an image.

    Parameters
    ----------
    image
        The image or volume.
    masks
        Binary masks (N, H, W) in a .npy or .npz file, or an image of instance ids.
    logits
        The logits of one sigmoid per instance.
    probs
        The probabilities of each instance.
    boxes
        x0, y0, x1, y1 of each instance, for per-box masks: .npy, .npz, .json or a text table.
    class_ids
        The class of each instance, in the same formats.
    scores
        The confidence of each instance, in the same formats.
    out
        A file to write: .npy for (N, H, W) masks, .json for COCO polygons, or .png, .tif, .nii.gz, ... for a label
        image. Repeatable. The default is a label image, NAME-instances.png, beside the image.
    overlap
        Whether instances may share pixels in masks and polygons.
    semantic
        Write --class-ids into the label image, instead of 1 to N.
    tolerance
        How far a polygon may deviate from its mask, in pixels. The default keeps an IoU of 0.99.
    threshold
        The probability above which a pixel starts as foreground.
    letterbox
        Where the image lies in padded masks: center (YOLO), top-left (SAM), stretch or x0,y0,x1,y1.
    score_orientation
        Whether the instances describe a photo with its EXIF orientation applied, or as stored.
    check_alignment
        Refuse masks that fit the image better when flipped or rotated.
    value_range
        The image values LOW,HIGH that map to black and white, such as a CT window.
    crf
        auto, none, a preset or a JSON file of settings.
    max_boundary_error
        How far the input's boundaries may be from the true ones, in pixels. By default it is estimated.
    sam
        First let SAM 2 correct each instance. It downloads a model, and takes seconds on a CPU.
    sam_model
        The name or directory of another SAM 2 model. It implies --sam.
    threads
        By default every core.
    """
    from crispseg.cli.refine_options import InputOptions
    from crispseg.io import open_raster
    from crispseg.io.instances import read_instance_arguments, read_instance_array
    from crispseg.io.polygons import check_tolerance
    from crispseg.io.writing import check_mask_suffix, get_default_mask_suffix
    from crispseg.refinement import instances as library
    from crispseg.refinement.instances.inputs import select_instance_argument
    from crispseg.utils.output_guard import protect_outputs

    name, path = select_instance_argument(masks, logits, probs)
    if semantic and class_ids is None:
        raise InputError("--semantic writes each instance's class, so it needs --class-ids.")
    check_tolerance(tolerance)
    options = InputOptions(letterbox=letterbox, value_range=value_range).get_arguments()
    raster = open_raster(image)
    stem = Path(image.name.removesuffix(".gz")).stem
    outputs = out or (image.with_name(f"{stem}-instances{get_default_mask_suffix(image)}"),)
    for output in outputs:
        if output.suffix.lower() not in (".json", ".npy"):
            check_mask_suffix(output, raster.shape[:2] if raster.format == "array" else raster.shape)
    tables = {"boxes": boxes, "class_ids": class_ids, "scores": scores}
    with protect_outputs(outputs, [image, path, *tables.values(), crf if Path(crf).is_file() else None], force=force):
        columns: dict[str, Any] = {
            key: read_instance_array(table, key) for key, table in tables.items() if table is not None
        }
        arguments = read_instance_arguments(
            raster, name, path, columns.get("boxes"), options["letterbox"], score_orientation
        )
        columns |= {key: arguments.pop(key) for key in (name, "boxes", "letterbox")}
        result = library.refine_instances(
            instances=library.Instances(**columns),
            **arguments,
            overlap=overlap,
            threshold=threshold,
            check_alignment=check_alignment,
            value_range=options["value_range"],
            crf=crf,
            max_boundary_error=max_boundary_error,
            sam=sam_model or sam,
            threads=threads,
        )
        for output in outputs:
            _write_output(output, result, raster, semantic, tolerance)
    print(f"Refined {len(result)} instance{'s' * (len(result) != 1)}. Wrote {', '.join(map(str, outputs))}")


def _write_output(
    path: Path, result: InstanceRefinement, image: Raster, semantic: bool, tolerance: float | None
) -> None:
    from crispseg.io import write_mask
    from crispseg.io.instances import write_instance_masks
    from crispseg.utils.atomic_write import write_atomically

    if path.suffix.lower() == ".npy":
        write_instance_masks(path, result.regions, result.shape)
    elif path.suffix.lower() == ".json":
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(result.to_coco(image.path.name, tolerance)), encoding="utf-8")
    else:
        write_mask(path, result.to_label_image(result.class_ids if semantic else None), like=image)
