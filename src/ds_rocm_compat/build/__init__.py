"""From an op to its library: plan, stage, compile."""
