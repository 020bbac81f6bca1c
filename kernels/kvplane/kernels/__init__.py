"""The arithmetic of a step: one interface, and a back end for each kind of device."""
