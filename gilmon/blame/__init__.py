"""Works out who held the GIL, who waited, and which line is to blame, from a spool's records.

engine.py does that a chunk at a time. recording.py runs it over a finished recording.
"""
