"""Speculation: a drafter guesses a stream's next tokens, and one step of the model verifies them all."""
