"""Describes the layout and the folder of a recording on disk, and reads it as a stream."""
