"""Enrollment: label images, extract their faces, validate the labels and write the gallery."""
