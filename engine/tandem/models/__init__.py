"""Model families, as mathematics only."""
