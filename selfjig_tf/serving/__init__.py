"""The SavedModel, and the gRPC server and client for it."""
