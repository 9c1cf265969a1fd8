"""What all results share: status, display, saving and loading, drawing of plain arrays."""
