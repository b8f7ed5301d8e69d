"""Removing weak connected components from a label map."""

from typing import Any

import numpy as np

from crispseg.kernels.jit import kernel

_VISITED = -2


@kernel
def remove_weak_components(
    labels: Any, margins: Any, initial_labels: Any, min_evidence: float, agreement_weight: float
) -> None:
    """Give each 8-connected component with too little evidence the label that mostly surrounds it, in place.

    A pixel's evidence is 1 plus its margin, if positive, times `agreement_weight` (at least 1) if it has its initial
    label. Pixels whose label is -1 belong to no component.

    A flood fill starts only at a component's top corners, and stops at `min_evidence`, so its cost is bounded.
    """
    height, width = labels.shape
    queue = np.empty((9 * int(min_evidence + 2), 2), np.int64)
    for row in range(height):
        for column in range(width):
            label = labels[row, column]
            if (column and labels[row, column - 1] == label) or (row and labels[row - 1, column] == label) or label < 0:
                continue
            queue[0, 0], queue[0, 1], labels[row, column] = row, column, _VISITED
            count, position, evidence, replacement, vote_count = 1, 0, 0.0, label, 0
            while position < count and evidence < min_evidence:
                center_y, center_x = queue[position, 0], queue[position, 1]
                weight = agreement_weight if initial_labels[center_y, center_x] == label else 1.0
                position, evidence = position + 1, evidence + weight * (1 + max(margins[center_y, center_x], 0))
                for y in range(max(center_y - 1, 0), min(center_y + 2, height)):
                    for x in range(max(center_x - 1, 0), min(center_x + 2, width)):
                        if labels[y, x] == label:
                            queue[count, 0], queue[count, 1], labels[y, x] = y, x, _VISITED
                            count += 1
                        elif labels[y, x] >= 0:
                            # The Boyer-Moore majority vote.
                            replacement = replacement if vote_count else labels[y, x]
                            vote_count += 1 if labels[y, x] == replacement else -1
            for position in range(count):
                labels[queue[position, 0], queue[position, 1]] = replacement if evidence < min_evidence else label
