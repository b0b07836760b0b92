"""What a request asks of its output, as one llguidance grammar that workers apply from the first token."""
