"""Whole commands on real amounts of data: a directory of photos, and rasters larger than memory."""
