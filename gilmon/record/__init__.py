"""Recording. Only this package imports torch or the native core, and only when it is used."""
