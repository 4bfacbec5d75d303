"""Discovery, decoding and atomic writing of image and video files."""
