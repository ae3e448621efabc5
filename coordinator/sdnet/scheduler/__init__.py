"""The one queue of tasks, which are pictures and tiles, and the replicas that run them. It knows no model."""
