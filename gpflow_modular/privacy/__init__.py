"""What a file could give back of the rows, and how a default module avoids that."""
