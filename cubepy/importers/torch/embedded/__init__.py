"""cubepy within a PyTorch program, whose tensors stay on the host: `torch.compile`'s backend, and `to_torch`.

`backend` has AOTAutograd make graphs, each of which becomes a `compiled.CompiledGraph`. `layer` is what `to_torch`
gives. Both keep weights on the device with `mirrors`.
"""
