"""The architectures. `catalog` registers them without loading PyTorch; `build` builds them."""
