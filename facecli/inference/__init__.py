"""Download, compilation and execution of the pretrained networks."""
