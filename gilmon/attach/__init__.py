"""Records processes that are already running, for `gilmon attach` and `gilmon top`."""
