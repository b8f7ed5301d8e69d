"""The primitives that terms are built from, implemented once for each kind of device."""
