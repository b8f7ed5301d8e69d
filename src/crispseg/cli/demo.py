"""`crispseg demo`."""

import time
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from crispseg.cli.common import ForceFlag

if TYPE_CHECKING:
    import numpy as np

DEFAULT_OUTPUT = Path("crispseg-demo.png")

# The objects in astronaut.jpg, as alternating x and y coordinates. Later polygons cover earlier ones.
_POLYGONS = {
    "flag": "0 0 44 0 95 215 60 260 22 400 45 511 0 511",
    "shuttle": "415 0 455 55 458 275 368 280 356 210 380 180 380 60",
    "suit": "112 205 230 250 305 232 348 272 362 350 290 511 44 511 20 420 42 280 68 238",
    "collar": "118 185 165 148 255 172 303 232 285 285 230 296 150 260",
    "head": "153 70 190 25 250 16 290 45 302 95 272 135 252 188 188 186 178 125 160 105",
    "helmet": "280 511 280 440 320 368 400 338 475 372 498 440 498 511",
}
_COLORS = ((0, 0, 0), (25, 211, 197), (255, 80, 170), (255, 208, 47), (63, 194, 91), (162, 89, 255), (45, 155, 240))
_STRIDE = 16
_MARGIN, _TITLE_HEIGHT = 12, 44


def demo(
    *, out: Annotated[Path, Parameter(alias="-o")] = DEFAULT_OUTPUT, crf: str = "auto", force: ForceFlag = False
) -> None:
    """Refine a coarse mask of a sample photo, and draw it before and after.

    The photo is NASA's portrait of Eileen Collins, which is in the public domain.

    Parameters
    ----------
    out
        The image to write.
    crf
        auto, a preset or a settings file.
    """
    from crispseg.crf.parsing import parse_crf
    from crispseg.io import overlay, read_image, write_image
    from crispseg.io.writing import check_image_suffix
    from crispseg.refinement import refine
    from crispseg.utils.output_guard import protect_outputs

    check_image_suffix(out)
    settings = parse_crf(crf)
    with protect_outputs([out], force=force):
        photo = read_image((files("crispseg.cli") / "astronaut.jpg").read_bytes())
        coarse_mask = create_coarse_mask(photo.shape[0])
        refine(photo, labels=coarse_mask, crf=settings)  # Loads or compiles the kernels.
        start_time = time.perf_counter()
        result = refine(photo, labels=coarse_mask, crf=settings)
        elapsed_milliseconds = 1000 * (time.perf_counter() - start_time)
        masks = {
            f"Rough mask, {len(coarse_mask)} x {len(coarse_mask)}": coarse_mask.repeat(_STRIDE, 0).repeat(_STRIDE, 1),
            "Refined by crispseg": result.labels,
        }
        write_image(out, _draw_panels({title: overlay(photo, ids, _COLORS, clear=[0]) for title, ids in masks.items()}))
    print(f"Refined the mask in {elapsed_milliseconds:.0f} ms. Wrote {out}")


def create_coarse_mask(side: int) -> "np.ndarray":
    """Return one label per block of pixels, as a network with an output stride of 16 would."""
    import numpy as np
    from PIL import Image, ImageDraw

    mask = Image.new("L", (side, side))
    for label, polygon in enumerate(_POLYGONS.values(), 1):
        ImageDraw.Draw(mask).polygon(list(map(int, polygon.split())), label)
    return np.asarray(mask)[_STRIDE // 2 :: _STRIDE, _STRIDE // 2 :: _STRIDE]


def _draw_panels(panels: dict[str, "np.ndarray"]) -> "np.ndarray":
    import numpy as np
    from PIL import Image, ImageDraw

    height, width = next(iter(panels.values())).shape[:2]
    canvas = Image.new("RGB", (len(panels) * (width + _MARGIN) + _MARGIN, height + _TITLE_HEIGHT + _MARGIN), "white")
    for index, (title, pixels) in enumerate(panels.items()):
        left = _MARGIN + index * (width + _MARGIN)
        canvas.paste(Image.fromarray(pixels), (left, _TITLE_HEIGHT))
        ImageDraw.Draw(canvas).text((left, _MARGIN - 2), title, "#222222", font_size=22)
    return np.asarray(canvas)
