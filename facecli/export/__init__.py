"""Files written from identification results: albums, copies and annotations."""
