"""What stands between a client and the routes: keys, limits on a body, request ids, logs and traces."""
