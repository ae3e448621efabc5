"""What two machines agree on: graphs, messages, discovery records and channel security."""
