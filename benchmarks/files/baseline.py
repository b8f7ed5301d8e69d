"""The script that people write today: pydensecrf under DeepLab's settings, with one process for each core.

python baseline.py IMAGES SCORES OUT    # three directories, or three files
"""

import sys
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from PIL import Image
from pydensecrf import densecrf


def refine_file(image_path: Path, scores_path: Path, out: Path) -> None:
    image = np.array(Image.open(image_path).convert("RGB"))
    height, width = image.shape[:2]
    planes = map(Image.fromarray, np.load(scores_path).astype(np.float32))
    logits = np.stack([np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes])
    crf = densecrf.DenseCRF2D(width, height, len(logits))
    crf.setUnaryEnergy(-logits.reshape(len(logits), -1))
    crf.addPairwiseGaussian(sxy=1, compat=3)
    crf.addPairwiseBilateral(sxy=67, srgb=3, rgbim=image, compat=4)
    Image.fromarray(np.argmax(crf.inference(10), 0).astype(np.uint8).reshape(height, width)).save(out)


if __name__ == "__main__":
    images, scores, out = map(Path, sys.argv[1:])
    if images.is_file():
        refine_file(images, scores, out)
    else:
        out.mkdir(exist_ok=True)
        with Pool() as pool:
            jobs = [(path, scores / f"{path.stem}.npy", out / f"{path.stem}.png") for path in sorted(images.iterdir())]
            pool.starmap(refine_file, jobs, chunksize=1)
