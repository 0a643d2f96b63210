"""The APIs that the server speaks. Each reads its body into a `GenerateRequest`, and writes answers in its own form."""
