"""A network as nodes: their shapes, how they are traced, and the passes that rewrite them."""
