"""Association of faces across video frames into tracklets and tracks."""
