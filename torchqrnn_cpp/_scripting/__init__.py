"""What `torch.jit.script` compiles in place of each module's `forward`."""
