"""Refining the shapes of a COCO, YOLO or labelme data set into a copy of it."""
