"""Read-only views of the state, for `rdzv status`, the JSON API and the page alike."""
