"""The network architectures. Build them with `crispseg.nn.create_network`."""
