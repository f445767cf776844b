"""What stands between a front end and its engine processes: routing and supervision."""
