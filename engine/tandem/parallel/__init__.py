"""One worker on several ranks."""
