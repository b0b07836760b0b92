"""Finding checkpoints and reading them onto the device."""
