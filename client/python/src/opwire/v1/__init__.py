"""The protocol's messages, made by tools/generate-stubs."""
