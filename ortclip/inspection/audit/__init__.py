"""Whether a step's update is sound, judged by its data flow."""
