"""The JSON of each route's answers, whole and as server-sent events."""
