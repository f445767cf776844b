"""What a server tells its operators: metrics, traces and the log of requests."""
