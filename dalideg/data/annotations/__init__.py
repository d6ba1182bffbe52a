"""Read targets that are not single classes: boxes, masks and label sets."""
