"""`crispseg cutout`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from crispseg.cli.common import ForceFlag
from crispseg.utils.errors import InputError


def cutout(
    image: Path,
    /,
    *,
    mask: Path,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    alpha: Path | None = None,
    blur: Annotated[bool, Parameter(negative=())] = False,
    radius: float | None = None,
    max_boundary_error: float | None = None,
    letterbox: str | None = None,
    check_alignment: bool = True,
    force: ForceFlag = False,
) -> None:
    """Cut an object out with a soft edge, or blur its background.

    Parameters
    ----------
    image
        The photo.
    mask
        A binary or soft mask, a trimap, or another tool's RGBA cutout.
    out
        The image to write. The default is NAME-cutout.png, or NAME-blurred.png, beside the photo.
    alpha
        Also write the matte, as an 8-bit grayscale image.
    blur
        Keep the background, and blur it as a lens would.
    radius
        The radius of the blur in pixels. It implies --blur. The default is 1.5% of the longer side.
    max_boundary_error
        How far the true edge, with its blur and hair, may lie from the mask's boundary, in pixels.
    letterbox
        Where the photo lies in a padded mask: center, top-left, stretch or x0,y0,x1,y1. By default it is detected.
    check_alignment
        Refuse a mask that fits the photo better when flipped or rotated.
    """
    import numpy as np

    from crispseg.cli.refine_options import InputOptions
    from crispseg.io import open_raster, read_image, read_mask, write_image
    from crispseg.io.writing import check_image_suffix
    from crispseg.refinement.cutout import estimate_matte, render_blurred_background, render_cutout
    from crispseg.utils.output_guard import protect_outputs

    blur = blur or radius is not None
    out = out or image.with_name(f"{image.stem}-{'blurred' if blur else 'cutout'}.png")
    if check_image_suffix(out) not in (".png", ".tif", ".tiff") and not blur:
        raise InputError(f"The format of {out} has no alpha channel. Use .png or .tif.")
    if alpha is not None:
        check_image_suffix(alpha)
    with protect_outputs([out, alpha], [image, mask], force=force):
        photo = read_image(image)
        mask_values = read_image(mask) if open_raster(mask).palette is None else read_mask(mask)
        placement = InputOptions(letterbox=letterbox).get_arguments()["letterbox"]
        matte = estimate_matte(photo, mask_values, max_boundary_error, placement, check_alignment)
        write_image(out, render_blurred_background(matte, radius) if blur else render_cutout(matte))
        if alpha is not None:
            write_image(alpha, np.rint(255 * matte.alpha).astype(np.uint8))
    print(f"Wrote {out}" + (f" and {alpha}" if alpha else ""))
