"""From embeddings to decisions: scores, thresholds, the template search and the policy."""
