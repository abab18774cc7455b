"""Makes plans of graphs, keeps them, and runs batches through them."""
