"""The numerical core: bounds, gradients and sites in NumPy, for a batch of GPs at once.

Every array has a leading axis `B` over independent problems. The other axes are `Q` latents,
`J` functions, `M` inducing points, `D` inputs and `n` observations.
"""
