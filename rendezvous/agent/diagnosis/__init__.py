"""Works out why a worker failed, and reports that to the server."""
