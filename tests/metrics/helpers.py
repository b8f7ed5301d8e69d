import numpy as np


def create_block_mask(shape, block_size, seed, ids=(0, 1, 2, 255)):
    coarse_mask = np.random.default_rng(seed).choice(ids, [-(-side // block_size) for side in shape])
    return coarse_mask[np.ix_(*[np.arange(side) // block_size for side in shape])]


def compute_reference_counts(truth, prediction, get_true_region=lambda _: True, get_predicted_region=lambda _: True):
    """Each region function takes a label, and returns the pixels that count for it."""
    columns = []
    for label in range(3):
        is_true = (truth == label) & get_true_region(label)
        is_predicted = (prediction == label) & get_predicted_region(label) & (truth != 255)
        columns.append([(is_true & is_predicted).sum(), is_true.sum(), is_predicted.sum()])
    return np.transpose(columns)
