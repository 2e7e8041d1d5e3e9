"""The middle end: the canonical form, the patterns in it, and the plan of kernels. Nothing here generates one."""
