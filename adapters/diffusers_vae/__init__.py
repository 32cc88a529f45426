"""`accelerate`, for diffusers' autoencoders."""
