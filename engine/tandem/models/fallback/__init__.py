"""Any other decoder, run from its own transformers code on our attention, cache and products.

Each token goes in as a sequence of its own, so nothing but our attention can mix two requests. A model is
served only once a trace has understood each of its attention calls, and a trial has given its own results.
"""
