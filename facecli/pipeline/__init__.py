"""From media sources to embedded faces, and the index that caches them."""
