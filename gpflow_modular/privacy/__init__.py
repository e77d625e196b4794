"""What a file could give back of the rows, and two ways to avoid that: a guard, and a proof."""
