"""Moving pages between the device and everything outside it."""
