"""The control plane of Tandem: one plan that drives pods and local processes."""
