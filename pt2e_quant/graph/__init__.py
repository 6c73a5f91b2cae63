"""Reading, matching, editing and normalizing exported graphs. Nothing here knows of specs or kernels."""
