"""Verification and identification error rates on labeled datasets."""
