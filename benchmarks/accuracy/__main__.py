"""Measure what has no result yet, and rewrite the accuracy tables. An interrupted run resumes."""

import argparse
import json
from functools import cache

from benchmarks.accuracy import page
from benchmarks.accuracy.measurement import measure_method
from benchmarks.accuracy.methods import METHODS
from benchmarks.accuracy.sets import GRIDLESS_INPUTS, INPUTS, PERTURBED_INPUTS, SETS, load_examples
from crispseg.utils.atomic_write import write_atomically

_INPUTS = {"": INPUTS, "enlarged": {name: INPUTS[name] for name in page.ENLARGED_INPUTS}, "no grid": GRIDLESS_INPUTS}
"""The inputs of each variant of a method, which follows a comma in its name."""
_CAMVID_INPUTS = {"": PERTURBED_INPUTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forget", nargs="+", default=[], choices=METHODS, help="measure these methods again")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--sets", nargs="+", default=[*SETS, "CamVid"], choices=[*SETS, "CamVid"])
    arguments = parser.parse_args()
    results = page.read_results() if page.RESULTS.exists() else {}
    for set_name in arguments.sets:
        for method_name in arguments.forget:
            results.get(set_name, {}).pop(method_name, None)
    load_cached_examples = cache(load_examples)
    for set_name in arguments.sets:
        set_results = results.setdefault(set_name, {})
        for method_name in arguments.methods:
            variant = method_name.partition(", ")[2]
            inputs = (_CAMVID_INPUTS if set_name == "CamVid" else _INPUTS).get(variant)
            if inputs and method_name not in set_results:
                set_results[method_name] = measure_method(load_cached_examples(set_name), method_name, inputs)
                with write_atomically(page.RESULTS) as temporary_path:
                    temporary_path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
                print(set_name, method_name, flush=True)
    if all(len(results.get(set_name, ())) == len(METHODS) for set_name in SETS):
        for path in (page.PAGE, page.README):
            text = page.render_page(path)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
