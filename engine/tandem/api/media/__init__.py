"""Pictures and videos in requests: fetching, decoding and processing them, and placing them in a prompt."""
