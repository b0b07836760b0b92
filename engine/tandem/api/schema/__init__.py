"""The request bodies.

No field is dropped unseen. Each one is declared, or is listed as harmless, or is refused by name unless its
value asks for nothing. A null always means that the field was not given.
"""
