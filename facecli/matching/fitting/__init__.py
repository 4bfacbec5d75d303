"""Fitting of projections and calibrations to labeled embeddings."""
