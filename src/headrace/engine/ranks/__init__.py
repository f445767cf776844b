"""One model on several devices: a worker process for each, and the executor that leads them."""
