"""Multi-object tracking: links detections into tracks."""
