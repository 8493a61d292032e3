"""Perfetto's own format, `.pftrace`."""
