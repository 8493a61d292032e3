"""Reads and writes Perfetto's own format, `.pftrace`."""
