"""One kernel for all calls of a local function: the gradient norm, and any optimizer's update."""
