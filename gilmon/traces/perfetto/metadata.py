"""The names under which a Perfetto trace stores what its format has no place for."""

# Instants of this category carry what Chrome JSON keeps in its metadata events and its header.
METADATA = "gil_metadata"
HEADER_EVENT = "gilmon_header"
# A file that is cut between two packets looks whole. So the header has END_KEY, which tells the
# reader to expect END_EVENT as the last event.
END_KEY = "gilmonHasEnd"
END_EVENT = "gilmon_end"
