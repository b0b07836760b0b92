"""Each route: from an HTTP request to its answer, or to an error that names the cause."""
