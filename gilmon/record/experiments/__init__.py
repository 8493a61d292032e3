"""Tries fixes while the program runs, and times them. Start at runner.py."""
