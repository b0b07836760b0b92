"""Expert parallelism: where each expert is, and how tokens get to it and back."""
