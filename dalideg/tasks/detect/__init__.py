"""Object detection: box matching, mAP and the task."""
