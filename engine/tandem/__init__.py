"""The data plane of Tandem: routers that speak OpenAI, and workers that speak tokens."""
