"""What the proxy tells of its work: metrics, history and logs."""
