"""What `llama-dealer demo` fetches and serves. The fetching needs the `demo` extra."""
