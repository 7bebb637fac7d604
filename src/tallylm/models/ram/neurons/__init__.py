"""The kinds of neuron, a module each. `tally` calls them all, and says how to add one."""
