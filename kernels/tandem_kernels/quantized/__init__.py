"""Products with quantised weights. Every checkpoint's format is held as one `packed.Packed` layout."""
