"""What routers, workers and the operator say to each other."""
