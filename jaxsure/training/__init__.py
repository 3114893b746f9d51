"""The training loop, and the patch samplers, objectives and optimisers that it uses."""
