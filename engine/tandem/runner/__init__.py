"""One step on the device: inputs, graphs and sampling."""
