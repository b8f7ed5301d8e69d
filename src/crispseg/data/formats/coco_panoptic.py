"""COCO's panoptic format: a JSON file of segments, and a PNG file of segment ids for each image."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from crispseg.data.dataset import Dataset, Entry
from crispseg.data.formats.annotation_lookup import ImageFinder, build_label_set
from crispseg.data.formats.coco_records import list_image_names, load_documents, parse_categories, sort_categories
from crispseg.data.formats.source import DatasetSource
from crispseg.data.label_mapping import create_label_set
from crispseg.io.filenames import get_stem
from crispseg.io.mask_decoding.codes import pack_colors
from crispseg.io.mask_decoding.decoder import IGNORED, MaskDecoder
from crispseg.io.text import wrap_format_errors


def read_panoptic(source: DatasetSource) -> Dataset | None:
    """Read panoptic annotations, unless instance annotations lie beside them and no file is selected."""
    paths = source.list_annotation_files((".json",))
    if source.masks is None and any(path.name.startswith("instances") for path in paths):
        return None
    paths = [path for path in paths if source.is_format_explicit or "panoptic" in path.name.lower()]
    documents = load_documents(paths, lambda record: "segments_info" in record, all_tasks=source.masks is not None)
    if not documents:
        return None
    categories = {path: parse_categories(path, document) for path, document in documents.items()}
    rows = list({row.name: row for row in sort_categories(categories.values())}.values())
    if source.table is None:
        labels, ids = create_label_set(rows, background=[]), {row.name: label for label, row in enumerate(rows)}
    else:
        used = {row.name: path for path, rows_by_id in categories.items() for row in rows_by_id.values()}
        labels, ids = build_label_set(source, rows, used, needs_background=False)

    segment_files: dict[str, list[Path]] = defaultdict(list)
    for path in source.image_paths if source.images is None else source.files:
        if path.suffix.lower() == ".png" and any("panoptic" in name.lower() for name in source.get_directories(path)):
            segment_files[path.name].append(path)
    excluded = {path for paths in segment_files.values() for path in paths}
    finder = ImageFinder(source, [path for path in source.image_paths if path not in excluded])

    entries: list[Entry] = []
    for path, document in documents.items():
        with wrap_format_errors(path, "COCO panoptic"):
            split = source.infer_file_split(path)
            names_by_id = {str(record["id"]): list_image_names(record)[0] for record in document["images"]}
            for annotation in document["annotations"]:
                name = names_by_id[str(annotation["image_id"])]
                image = finder.find_image(name, path, split)
                candidates = segment_files[annotation["file_name"]]
                if image is None or not candidates:
                    finder.report_missing(annotation["file_name"] if image else name, path)
                    continue
                ids_by_color = {0: IGNORED}
                for segment in annotation["segments_info"]:
                    color = tuple(int(segment["id"]).to_bytes(3, "little"))
                    label = ids[categories[path][int(segment["category_id"])].name]
                    ids_by_color[int(pack_colors(color))] = IGNORED if label == labels.ignore else label
                hint = "Its JSON file lists no segment with that id."
                decoder = MaskDecoder(ids_by_color, len(labels), by_color=True, error_hint=hint)
                mask = min(candidates, key=lambda candidate: candidate.parent.name != get_stem(path))
                # Segment ids differ between images, so the decoder does not apply to predictions.
                entries.append(replace(source.create_mask_entry(image, mask, decoder, split), decoder=None))
    return source.create_dataset(entries, labels, "COCO panoptic", extra_files=documents)
