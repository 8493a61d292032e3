"""Reads trace files into the model, and writes the model to them.

Nothing here needs torch or the native core.
"""
