"""The ways in which well-known projects call pydensecrf. Each function receives the two modules that they import."""

import numpy as np


def compute_softmax(scores):
    exponentials = np.exp(scores - scores.max(axis=0))
    return exponentials / exponentials.sum(axis=0)


def run_readme(dcrf, utils, image, logits):
    label_count, h, w = logits.shape
    crf = dcrf.DenseCRF2D(w, h, label_count)
    crf.setUnaryEnergy(-np.log(compute_softmax(logits)).reshape((label_count, -1)))
    crf.addPairwiseGaussian(sxy=(3, 3), compat=3, kernel=dcrf.DIAG_KERNEL, normalization=dcrf.NORMALIZE_SYMMETRIC)
    crf.addPairwiseBilateral(sxy=(80, 80), srgb=(13, 13, 13), rgbim=image, compat=10)
    return np.argmax(crf.inference(5), axis=0).reshape((h, w))


def _infer_from_softmax(dcrf, utils, image, probs, gaussian, bilateral):
    label_count, h, w = probs.shape
    unary = np.ascontiguousarray(utils.unary_from_softmax(probs))
    crf = dcrf.DenseCRF2D(w, h, label_count)
    crf.setUnaryEnergy(unary)
    crf.addPairwiseGaussian(sxy=gaussian[0], compat=gaussian[1])
    crf.addPairwiseBilateral(sxy=bilateral[0], srgb=bilateral[1], rgbim=np.copy(image, "C"), compat=bilateral[2])
    return np.array(crf.inference(10)).reshape((label_count, h, w))


def run_deeplab(dcrf, utils, image, logits):
    return np.argmax(_infer_from_softmax(dcrf, utils, image, compute_softmax(logits), (1, 3), (67, 3, 4)), axis=0)


def run_deeplab_caffe(dcrf, utils, image, logits):
    return np.argmax(_infer_from_softmax(dcrf, utils, image, compute_softmax(logits), (3, 3), (49, 5, 4)), axis=0)


def run_deeplab_camvid(dcrf, utils, image, logits):
    return np.argmax(_infer_from_softmax(dcrf, utils, image, compute_softmax(logits), (3, 3), (50, 3, 5)), axis=0)


def run_stego(dcrf, utils, image, logits):
    return _infer_from_softmax(dcrf, utils, image[:, :, ::-1], compute_softmax(logits), (1, 3), (67, 3, 4)).argmax(0)


def run_psa(dcrf, utils, image, logits):
    maps = compute_softmax(logits)[1:3]
    maps /= maps.max(axis=(1, 2), keepdims=True)
    scores = [np.concatenate((np.power(1 - maps.max(axis=0, keepdims=True), alpha), maps)) for alpha in (4, 32)]
    return np.stack(
        [_infer_from_softmax(dcrf, utils, image, score, (3, 3), (80, 13, 10)).argmax(0) for score in scores]
    )


def run_cutler(dcrf, utils, image, logits):
    mask = (logits.argmax(0) == 1).astype(np.float32)
    return np.argmax(
        _infer_from_softmax(dcrf, utils, image, compute_softmax(np.stack([1 - mask, mask])), (3, 7), (50, 5, 10)), 0
    )


def run_downsampled(dcrf, utils, image, logits):
    """Downsampled by 8, with scaled sigmas, as in a training loss."""
    small = compute_softmax(logits)[:, ::8, ::8]
    return _infer_from_softmax(dcrf, utils, image[::8, ::8], small, (3 / 12, 3), (80 / 12, 13, 10)).argmax(0)


def run_irn(dcrf, utils, image, logits):
    keys, labels = np.unique(logits.argmax(0), return_inverse=True)
    h, w = image.shape[:2]
    crf = dcrf.DenseCRF2D(w, h, len(keys))
    crf.setUnaryEnergy(utils.unary_from_labels(labels, len(keys), gt_prob=0.7, zero_unsure=False))
    crf.addPairwiseGaussian(sxy=3, compat=3)
    crf.addPairwiseBilateral(sxy=50, srgb=5, rgbim=np.ascontiguousarray(np.copy(image)), compat=10)
    return keys[np.argmax(np.array(crf.inference(10)).reshape((len(keys), h, w)), axis=0)]


def run_manga(dcrf, utils, image, logits):
    mask = (255 * compute_softmax(logits)[1]).astype(np.uint8)[:, :, None]
    probs = np.concatenate([255 - mask, mask], axis=2).astype(np.float32) / 255.0
    unary = np.ascontiguousarray(utils.unary_from_softmax(probs.transpose((2, 0, 1)).reshape((2, -1))))
    crf = dcrf.DenseCRF2D(image.shape[1], image.shape[0], 2)
    crf.setUnaryEnergy(unary)
    crf.addPairwiseGaussian(sxy=1, compat=3, kernel=dcrf.DIAG_KERNEL, normalization=dcrf.NO_NORMALIZATION)
    crf.addPairwiseBilateral(
        sxy=23, srgb=7, rgbim=image, compat=20, kernel=dcrf.DIAG_KERNEL, normalization=dcrf.NO_NORMALIZATION
    )
    return np.array(np.argmax(crf.inference(5), axis=0).reshape(image.shape[:2]) * 255, dtype=np.uint8)


def run_doodler(dcrf, utils, image, logits):
    """Scribbles with 0 for "unlabeled", and with height and width swapped."""
    scribbles = np.zeros(image.shape[:2], int)
    scribbles[::6] = logits.argmax(0)[::6] + 1
    (h, w), n = scribbles.shape, len(logits)
    crf = dcrf.DenseCRF2D(h, w, n)
    crf.setUnaryEnergy(utils.unary_from_labels(scribbles, n, gt_prob=0.51))
    crf.addPairwiseGaussian(sxy=(3, 3), compat=3, kernel=dcrf.DIAG_KERNEL, normalization=dcrf.NORMALIZE_SYMMETRIC)
    scale = 1 + max(h, w) / 600
    features = utils.create_pairwise_bilateral(sdims=(40, 40), schan=(scale, scale, scale), img=image, chdim=2)
    crf.addPairwiseEnergy(features, compat=10, kernel=dcrf.DIAG_KERNEL, normalization=dcrf.NORMALIZE_SYMMETRIC)
    return np.argmax(crf.inference(10), axis=0).reshape((h, w)).astype(np.uint8) + 1


def run_volume(dcrf, utils, image, logits):
    voxels = np.stack([np.roll(image[::2, ::2, 1], shift, 1) for shift in range(4)])
    p = np.stack([np.roll(compute_softmax(logits)[1, ::2, ::2], shift, 1) for shift in range(4)])
    crf = dcrf.DenseCRF(np.prod(voxels.shape), 2)
    crf.setUnaryEnergy(utils.unary_from_softmax(np.stack([1 - p, p])))
    crf.addPairwiseEnergy(utils.create_pairwise_gaussian(sdims=(5, 5, 5), shape=voxels.shape), compat=2)
    crf.addPairwiseEnergy(utils.create_pairwise_bilateral(sdims=(5, 5, 5), schan=(5,), img=voxels), compat=3)
    Q, tmp1, tmp2 = crf.startInference()
    for _ in range(2):
        crf.stepInference(Q, tmp1, tmp2)
    return np.argmax(Q, axis=0).reshape(voxels.shape)


def run_anisotropic_with_costs(dcrf, utils, image, logits):
    label_count, h, w = logits.shape
    crf = dcrf.DenseCRF2D(w, h, label_count)
    crf.setUnaryEnergy(utils.unary_from_softmax(compute_softmax(logits)))
    crf.addPairwiseGaussian(sxy=(2, 9), compat=-np.linspace(1, 3, label_count, dtype=np.float32))
    crf.addPairwiseBilateral(
        sxy=30, srgb=9, rgbim=image, compat=np.triu(np.full((label_count, label_count), 8, np.float32), 1)
    )
    return np.argmax(crf.inference(5), axis=0).reshape((h, w))


WORKFLOWS = [
    run_readme,
    run_deeplab,
    run_deeplab_caffe,
    run_deeplab_camvid,
    run_stego,
    run_psa,
    run_cutler,
    run_downsampled,
    run_irn,
    run_manga,
    run_doodler,
    run_volume,
    run_anisotropic_with_costs,
]
