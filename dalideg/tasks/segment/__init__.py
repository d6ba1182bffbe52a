"""Semantic segmentation: mIoU and the task."""
