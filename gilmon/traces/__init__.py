"""Trace files, to and from the model. Nothing here needs torch or the native core."""
