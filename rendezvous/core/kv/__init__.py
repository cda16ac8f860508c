"""Keys and queues, and the requests that wait for them."""
