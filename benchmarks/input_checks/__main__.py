"""Print the error rates of an input check, or fit the letterbox test."""

import argparse
from collections import Counter

from benchmarks.accuracy.sets import DESIGN_SETS, SETS
from benchmarks.input_checks.encodings import count_encoding_errors
from benchmarks.input_checks.letterbox import count_letterbox_errors, create_placed_images, fit_weights
from benchmarks.input_checks.orientation import count_orientation_errors

_OTHER_SETS = [name for name in SETS if name not in DESIGN_SETS]


def print_counts(counts: dict[str, Counter[str]]) -> None:
    columns = sorted({column for row in counts.values() for column in row})
    print("| |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for name, row in counts.items():
        print(f"| {name} |", " | ".join(str(row[column]) for column in columns), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["letterbox", "orientation", "encodings", "fit"])
    match parser.parse_args().task:
        case "letterbox":
            print_counts(count_letterbox_errors(create_placed_images(_OTHER_SETS)))
        case "orientation":  # No other set has cracks.
            print_counts(count_orientation_errors([*_OTHER_SETS, "CamVid", "CrackForest"]))
        case "encodings":
            print_counts(count_encoding_errors(_OTHER_SETS))
        case "fit":
            images = list(create_placed_images(DESIGN_SETS))
            for kind in ("logits", "labels"):
                print(kind, fit_weights(images, kind))


if __name__ == "__main__":
    main()
