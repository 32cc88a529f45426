"""How frames and matrices lie in memory, and the kernels that rearrange them."""
