"""Reads and writes Chrome JSON, the format that torch.profiler writes."""
