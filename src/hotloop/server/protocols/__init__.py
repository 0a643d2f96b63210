"""One module per protocol. Each reads its body into a `Job`, and writes parts of answers in its own words."""
