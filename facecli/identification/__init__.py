"""Identification and verification of probes from images, videos and live streams."""
