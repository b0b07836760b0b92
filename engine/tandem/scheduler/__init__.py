"""What runs in the next step. Pure: no torch, sockets or clock."""
