"""Who is asking, and how much of the server they may have. All its models share this state."""
