"""The recording side. Only this package imports torch or the native core, and only on first use."""
