"""Everything after the backward pass: unscale, norm, clip, skip, accumulate and the optimizers."""
