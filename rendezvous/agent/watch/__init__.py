"""Works out why a worker failed or what it waits for, and reports that to the server."""
