"""Face detectors, which return boxes, landmarks and confidences."""
