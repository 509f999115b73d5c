"""The training loop, with its optimizer, sampler, resume points and CUDA graphs."""
