"""One reader for each family of image file formats."""
