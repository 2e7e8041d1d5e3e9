"""From a model to a step: the pipeline, its objective, settings and precision."""
