"""The Lightning modules, and what makes a loop that is built for gradients drive a filter."""
