"""What happens in one step, on the ranks and in the reference."""
