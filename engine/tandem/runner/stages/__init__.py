"""What a request's options add to a step, between its forward pass and its sampling."""
