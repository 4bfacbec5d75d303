"""Copies of images and videos in which faces are hidden."""
