"""Results as text, JSON and HTML. Nothing is worked out here."""
