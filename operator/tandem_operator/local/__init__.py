"""`tandem serve`: an InferenceService as processes of this machine, with no cluster."""
