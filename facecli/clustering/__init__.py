"""Clustering of unnamed faces, and the group directories that present the clusters."""
