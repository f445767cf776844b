"""The connectors: host memory for evicted prefixes, and peers that prefill and encode."""
