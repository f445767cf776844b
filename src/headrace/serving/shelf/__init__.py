"""Several models on one server, which are loaded when asked for and share a memory budget."""
