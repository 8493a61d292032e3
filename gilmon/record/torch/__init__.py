"""What gilmon does inside torch. Only this package imports it."""
