"""The blocking front end, exported as `rdzv.join`, `rdzv.Group` and `rdzv.Store`."""
