"""Training. Every search runs through `Trainer`, and takes its constants from `policy`."""
