"""Who owns each page, and which prefixes are cached. Pure: no torch, sockets or clock."""
