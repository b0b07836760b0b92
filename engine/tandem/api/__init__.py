"""OpenAI routes, chat templates and the detokenizer."""
