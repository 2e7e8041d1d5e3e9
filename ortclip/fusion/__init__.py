"""Decides which nodes run together as one kernel. Nothing here generates or runs one."""
