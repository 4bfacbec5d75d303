"""From aligned crops to embeddings. Each encoder is one module, which `encoder` names."""
