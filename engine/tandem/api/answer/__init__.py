"""From streams of tokens to an HTTP response."""
