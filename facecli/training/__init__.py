"""Metric training, threshold tuning and eigenface inspection on labeled datasets."""
