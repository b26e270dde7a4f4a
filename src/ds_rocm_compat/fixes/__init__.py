"""What we change in DeepSpeed, and why."""
