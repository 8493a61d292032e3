"""Chrome JSON, the format that torch.profiler writes."""
