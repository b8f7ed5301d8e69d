"""Tune on 50 CamVid val images, and score the result on CamVid test. Run: python -m benchmarks.accuracy.tuning"""

import time
from pathlib import Path

from benchmarks.accuracy.sets import get_data_path
from crispseg import evaluate, tune
from crispseg.data import open_dataset
from crispseg.utils.atomic_write import write_json

RESULTS = Path(__file__).parents[1] / "results/tuning.json"


def main() -> None:
    camvid, start_time = open_dataset(get_data_path("CamVid")), time.perf_counter()
    result = tune(camvid.split("val").subset(range(0, 100, 2)), logits=get_data_path("scores/CamVid/val"))
    seconds = time.perf_counter() - start_time
    rows = {"Tuned": result.crf, "Default": None, "Biases only": result.candidates["Biases only"]}
    test = evaluate(camvid.split("test"), logits=get_data_path("scores/CamVid/test"), crf=rows, trimap_width=4)
    results = {
        "seconds": round(seconds),
        "trials": result.trials,
        "held_out": [result.verdict, *result.remarks],
        "crf": result.crf.to_dict(),
        "test": {name: round(100 * row.figures["mean_iou"], 2) for name, row in test.rows.items()},
        "tuned_against_default": str(test.difference("Tuned", to="Default")),
    }
    write_json(RESULTS, results)
    print(results)


if __name__ == "__main__":
    main()
