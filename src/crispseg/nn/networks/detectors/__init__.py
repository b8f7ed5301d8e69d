"""Object detectors. They are created and stored like the segmentation networks."""
