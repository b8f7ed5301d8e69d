"""One reader per data format. Each takes a `DatasetSource`, and returns None if the files are not in its format."""
