"""The recording on disk: its layout, its folder, and a reader that streams."""
