"""The parts that models are made of. Each hides the kernels chosen for the device."""
