"""From one rank's tables to its summary."""
