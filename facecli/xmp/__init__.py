"""Reading and writing of face regions and keywords in XMP."""
