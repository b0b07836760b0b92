"""`tandem bench`: a load client for any OpenAI endpoint. It needs no torch."""
