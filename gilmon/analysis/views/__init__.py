"""Groupings of a timeline, which become the tables of a report."""
