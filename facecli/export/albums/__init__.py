"""Albums: a directory of links or copies for each person, and its manifest."""
