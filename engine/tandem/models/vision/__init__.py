"""Models that take pictures: an encoder for each family, in front of one of our language models."""
